"""Runs the scripts of flows.py, and reads what they leave."""

import dataclasses
import json
import os
from pathlib import Path
from unittest import mock

import numpy as np
import support
import tensorflow as tf

FLOWS = Path(__file__).with_name("flows.py")
ALL = [
    *("epochs", "reads_the_model_dir", "two_estimators", "train_and_evaluate", "stops_early"),
    *("own_saver_hook", "python_inputs", "state_outside_hooks", "catches_an_error", "canned"),
]


@dataclasses.dataclass
class Left:
    weights: dict
    results: dict
    checkpoints: list

    @classmethod
    def at(cls, out):
        listed = tf.train.get_checkpoint_state(str(out)).all_model_checkpoint_paths
        return cls(
            support.weights(tf.train.latest_checkpoint(str(out))),
            json.loads((out / "results.json").read_text()),
            [os.path.relpath(each, out) for each in listed],
        )

    def assert_is_close_to(self, other, tolerance=1e-5):
        assert self.weights.keys() == other.weights.keys()
        for name, value in self.weights.items():  # An optimizer's sums are too large for 1e-5.
            np.testing.assert_allclose(value, other.weights[name], tolerance / 20, tolerance)
        assert self.results.keys() == other.results.keys()
        for name, values in self.results.items():
            if np.asarray(values).dtype.kind == "f":
                np.testing.assert_allclose(values, other.results[name], 0, 10 * tolerance)
            else:
                assert values == other.results[name]


def run(out, *arguments, flags=("--managed",)):
    with mock.patch.dict(os.environ, OUT=str(out)):
        assert support.command("exec", *flags, FLOWS, *arguments) == 0
    return Left.at(out)


def checkpoint_files(out):
    return sorted(each.name for each in out.glob("model.ckpt*"))
