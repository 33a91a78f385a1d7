"""The Keras and the sharded model. Other tests train digits and wide_deep."""

import gzip
import hashlib

import numpy as np
import pytest
from estimator_harness_models.fashion_mnist import data
from estimator_harness_models.recommender.model_def import load_ratings
from sklearn.datasets import load_digits
from sklearn.linear_model import Ridge
from sklearn.preprocessing import OneHotEncoder

import estimator_harness as eh


def test_the_cnn_reads_a_folder_of_idx_files_and_checks_them(tmp_path, monkeypatch):
    # The digits, enlarged, stand in for clothes, which would have to be downloaded.
    digits = load_digits()
    images = np.pad(np.kron(digits.images * 15, np.ones((3, 3))), [(0, 0), (2, 2), (2, 2)])
    files = {}
    for part, rows in (("train", slice(1500)), ("t10k", slice(1500, None))):
        files[f"{part}-images-idx3-ubyte"] = bytes(16) + images[rows].astype("uint8").tobytes()
        files[f"{part}-labels-idx1-ubyte"] = (
            bytes(8) + digits.target[rows].astype("uint8").tobytes()
        )
    for name, content in files.items():
        packed = name.startswith("train")
        (tmp_path / (name + ".gz" * packed)).write_bytes(
            gzip.compress(content) if packed else content
        )
    config = {"max_steps": 50, "data": {"folder": str(tmp_path)}}
    with pytest.raises(ValueError, match="does not match Fashion-MNIST's checksum"):
        eh.train("fashion_mnist", config, run_dir=tmp_path / "run")
    monkeypatch.setattr(
        data, "_SHA256", {name: hashlib.sha256(each).hexdigest() for name, each in files.items()}
    )
    assert eh.train("fashion_mnist", config, run_dir=tmp_path / "run").metrics["accuracy"] > 0.8


def test_the_recommender_beats_the_biases(run_dir):
    train, validation = load_ratings()
    ids = ["userId", "movieId"]
    encoder = OneHotEncoder(handle_unknown="ignore").fit(train[ids])
    biases = Ridge(3).fit(encoder.transform(train[ids]), train["rating"])
    errors = biases.predict(encoder.transform(validation[ids])) - validation["rating"]
    run = eh.train("recommender", run_dir=run_dir)
    assert run.metrics["rmse"] < np.sqrt(np.mean(errors**2))
