"""Fashion-MNIST (Zalando Research, MIT licence): 70,000 pictures of clothes, in ten classes."""

import gzip
import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

_DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
_URL = "https://storage.googleapis.com/tensorflow/tf-keras-datasets"
# Of the unpacked files, since those who hand them out pack them differently.
_SHA256 = {
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
}


def load(part: str, folder: str | None = None) -> tuple[Any, Any]:
    """The images and labels of "train" or "t10k": from `folder`, Debian's package or the web."""
    images = np.frombuffer(_read(f"{part}-images-idx3-ubyte", folder), np.uint8, offset=16)
    labels = np.frombuffer(_read(f"{part}-labels-idx1-ubyte", folder), np.uint8, offset=8)
    return images.reshape(-1, 28, 28, 1), labels


def _read(name: str, folder: str | None) -> bytes:
    if folder is None and not _DEBIAN_FOLDER.is_dir():
        path = Path(
            tf.keras.utils.get_file(
                origin=f"{_URL}/{name}.gz", cache_subdir="datasets/fashion-mnist"
            )
        )
    else:
        plain = Path(folder or _DEBIAN_FOLDER, name).expanduser()
        path = plain if plain.exists() else plain.with_suffix(".gz")
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    if hashlib.sha256(content).hexdigest() != _SHA256[name]:
        raise ValueError(f"{path} does not match Fashion-MNIST's checksum. Replace or delete it.")
    return content
