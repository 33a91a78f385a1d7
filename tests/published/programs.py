"""Each program writes its data into a folder, and returns the arguments of `exec` for it."""

import json
import random
import struct
from pathlib import Path

import bert_files

DRIVERS = Path(__file__).parent / "drivers"


def driver(name, *flags):
    return lambda _: [*flags, DRIVERS / f"run_{name}.py"]


def bert(folder):
    return ["--tf1", "-m", bert_files.MODULE, *bert_files.write(folder, "out", epochs=4)]


def albert(folder):
    bert_files.write(folder, "out")
    config = json.loads((folder / "bert_config.json").read_text())
    (folder / "bert_config.json").write_text(json.dumps({**config, "embedding_size": 8}))
    return ["--tf1", DRIVERS / "run_albert.py"]


OFFICIAL = ["--data_dir=.", "--model_dir=out", "--data_format=channels_last", "--train_epochs=2"]


def mnist(folder):
    """The script downloads only the files that it doesn't find."""
    draws, rows = random.Random(0), 64
    for part in ("train", "t10k"):
        images = struct.pack(">4I", 2051, rows, 28, 28) + draws.randbytes(rows * 28 * 28)
        labels = struct.pack(">2I", 2049, rows) + bytes(draws.choices(range(10), k=rows))
        (folder / f"{part}-images-idx3-ubyte").write_bytes(images)
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(labels)
    return [
        "--tf1",
        "-m",
        "official.r1.mnist.mnist",
        *OFFICIAL,
        "--batch_size=16",
        "--export_dir=e",
    ]


def resnet(folder):
    draws = random.Random(0)
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        records = (bytes([label]) + draws.randbytes(32 * 32 * 3) for label in range(10))
        (folder / f"{name}.bin").write_bytes(b"".join(records))
    flags = ["--epochs_between_evals=1", "--batch_size=8", "--resnet_size=8"]
    return [DRIVERS / "run_resnet.py", *OFFICIAL, *flags]


def opennmt(folder):
    draws, words = random.Random(0), list("abcdefgh")
    (folder / "vocabulary").write_text("\n".join(["<blank>", "<s>", "</s>", *words]) + "\n")
    lines = (" ".join(draws.choices(words, k=draws.randint(2, 6))) for _ in range(60))
    (folder / "text").write_text("\n".join(lines) + "\n")
    files = [f"{part}_{kind}_file" for part in ("train", "eval") for kind in ("features", "labels")]
    config = {
        "model_dir": "out",
        "data": {"vocabulary": "vocabulary", **dict.fromkeys(files, "text")},
        "params": {"optimizer": "AdamOptimizer", "learning_rate": 0.01, "beam_width": 2},
        "train": {"batch_size": 4, "bucket_width": 1, "train_steps": 40},
    }
    (folder / "config.yml").write_text(json.dumps(config))
    flags = [f"--model={DRIVERS / 'opennmt_model.py'}", "--config=config.yml"]
    return ["--tf1", "-m", "opennmt.bin.main", "train_and_eval", *flags]


PROGRAMS = {
    **{each.__name__: each for each in (albert, bert, mnist, opennmt, resnet)},
    **{
        name: driver(name, "--tf1")
        for name in ("adanet", "deepctr", "dltk", "gan", "lattice", "mesh", "texar")
    },
    "ranking": driver("ranking"),
}
