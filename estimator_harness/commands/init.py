"""Writes a small model definition to start from."""

import keyword
import re
import string
from importlib import resources
from pathlib import Path

from estimator_harness.errors import UsageError

# The template's files. Their own names must mean nothing to Bazel or to pytest.
_FILES = {
    "model_def.py.in": "model_def.py",
    "config.yaml.in": "config.yaml",
    "search.yaml.in": "search.yaml",
    "test.py.in": "test_$name.py",
    "BUILD.in": "BUILD",
}


def write(folder: Path) -> list[Path]:
    name = folder.absolute().name.replace("-", "_")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise UsageError(
            f"'{folder.absolute().name}' can't name a class and a Bazel target. Start with a "
            "letter, and use letters, digits, _ and -."
        )
    class_name = "".join(word[:1].upper() + word[1:] for word in name.split("_"))
    if keyword.iskeyword(class_name) or class_name == "BUILD":
        class_name += "Trial"
    texts = {
        folder / string.Template(target).substitute(name=name): string.Template(
            resources.files("estimator_harness.commands")
            .joinpath("template")
            .joinpath(source)
            .read_text()
        ).substitute(name=name, Name=class_name)
        for source, target in _FILES.items()
    }
    for path in filter(Path.exists, texts):
        raise UsageError(f"{path} is already there, and is left alone. Choose another NAME.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in texts.items():
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Can't write to {folder}: {error.strerror}.") from None
    return list(texts)
