"""What makes a call the same call: its arguments, its params, its input pipeline and its files."""

import dataclasses
import hashlib
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from estimator_harness.compat import datasets, estimators
from estimator_harness.compat import hooks as stock_hooks
from estimator_harness.compat.script_seams import Call
from estimator_harness.graphs import identity as pipelines
from estimator_harness.objects.fingerprint import Fingerprints
from estimator_harness.scripts.file_watch import FileWatch
from estimator_harness.storage import file_versions, places
from estimator_harness.storage.bucket import mirror

_SHOWN_ARGUMENTS = (
    "steps",
    "max_steps",
    "name",
    "predict_keys",
    "yield_single_examples",
    "as_text",
)
_PATH_ARGUMENTS = ("checkpoint_path", "export_dir_base", "ckpt_dir_or_file", "checkpoint_dir")
# Of the files that one constant or pattern names, so many are looked at, spread over all of them.
_MAX_FILES, _MAX_REMOTE_FILES = 1000, 16
# They share these bytes. A file that is larger than its share is read in blocks, spread over it.
_MAX_BYTES, _MAX_REMOTE_BYTES = 2**30, 2**24
_BLOCK_BYTES = 2**18
_MAX_PATH_LENGTH = 4096

# A file's name, or "" if the script has written it, and its digest, or None if it can't be known.
FileDigest = list[Any]


@dataclasses.dataclass
class CallIdentity:
    call: str
    params: str
    # Those of TensorFlow and Python. Others would build other ops from the same input_fn.
    versions: str = ""
    pipeline: str = ""
    data: str = ""
    files: list[FileDigest] = dataclasses.field(default_factory=list)
    # The files that the pipeline's Python has opened as it ran, by their paths.
    opened: dict[str, str | None] = dataclasses.field(default_factory=dict)

    def other_arguments(self, former: "CallIdentity") -> str | None:
        if self.call != former.call:
            return f"calls {self.call} where it called {former.call}"
        return f"calls {self.call} with other params than" if self.params != former.params else None

    def other_input(self, former: "CallIdentity") -> str | None:
        for new, old in itertools.zip_longest(self.files, former.files):
            if not (new and old) or any(a and b and a != b for a, b in zip(new, old, strict=True)):
                return f"calls {self.call} on other data{_in_brackets((new or old)[0])} than"
        for path, digest in former.opened.items():
            if self.opened.get(path) not in (None, digest):
                return f"calls {self.call} on other data ({path}) than"
        is_comparable = self.versions == former.versions
        if self.data != former.data or (is_comparable and self.pipeline != former.pipeline):
            return f"calls {self.call} with another input pipeline than"
        return None


class Identities:
    """Reads each file and each large object once, for as long as it stays as it is."""

    def __init__(self, watch: FileWatch) -> None:
        self._watch, self._fingerprints = watch, Fingerprints()
        self._digests: dict[object, str] = {}

    def of(self, kind: str, call: Call) -> CallIdentity:
        """What is known before the input_fn is called."""
        given, rename = call.arguments, self._renaming(call)
        shown = [
            f"{name}={given[name]}" for name in _SHOWN_ARGUMENTS if given.get(name) is not None
        ]
        shown += filter(None, map(stock_hooks.step_limit, given.get("hooks") or ()))
        for path in filter(None, map(given.get, _PATH_ARGUMENTS)):
            shown.append(rename(os.path.abspath(os.fsdecode(path))))
        params = [] if call.estimator is None else [estimators.given_params(call.estimator)]
        digest = self._fingerprints.of(params, rename=rename, with_settings=True)
        name = kind if call.estimator else call.method.__name__
        return CallIdentity(f"{name}({', '.join(shown)})", digest)

    def add_input(self, identity: CallIdentity, call: Call, result: Any) -> bool:
        """Takes what the input_fn has returned or raised. Returns whether that calls Python."""
        rename, roots, others = self._renaming(call), [], []
        for part in tf.nest.flatten(result, expand_composites=not _has_dataset(result)):
            op = datasets.dataset_op(part) if isinstance(part, tf.data.Dataset) else None
            if op or tf.is_symbolic_tensor(part):
                roots.append(op or part.op)
            else:
                others.append(type(part) if isinstance(part, BaseException) else part)

        def note_files(strings: list[bytes]) -> list[bytes]:
            return self._with_files_noted(strings, identity.files, call, rename)

        pipeline = pipelines.of(roots, note_files)
        others += pipeline.python_functions
        if any(each.startswith("QueueEnqueue") for each in pipeline.op_types):  # Python feeds it.
            others.append(call.arguments["input_fn"])
        identity.versions = f"{tf.__version__} {sys.version_info[:2]}"
        identity.pipeline = pipeline.digest + self._fingerprints.of(others, rename=rename)
        identity.data = pipeline.data_digest
        return bool(pipeline.python_functions)

    def add_opened(self, identity: CallIdentity, call: Call, paths: Iterable[str]) -> bool:
        """Takes whole paths, or the names that `opened` has for them. Returns if one is new."""
        rename, folder = self._renaming(call), os.path.realpath(call.estimator.model_dir)
        count = len(identity.opened)
        for path in paths:
            if (name := rename(path)) not in identity.opened and len(identity.opened) < _MAX_FILES:
                local = places.Places(folder, self._watch.temporary).path_of(name)
                share = _MAX_BYTES // (len(identity.opened) + 1) ** 2
                identity.opened[name] = local and self._digest(local, share)
        return len(identity.opened) > count

    def _renaming(self, call: Call) -> Callable[[str], str]:
        """A model_dir may move, and each process has its own temporary files."""
        folder = os.fspath(call.estimator.model_dir) if call.estimator else self._watch.home
        folders = {os.path.abspath(folder), os.path.realpath(folder)} if folder else set()
        folders |= {mirror.location(each) for each in folders}

        def rename(text: str) -> str:
            if len(text) > _MAX_PATH_LENGTH or "/" not in text:
                return text
            if own := next((each for each in folders if places.is_within(text, each)), None):
                return places.HOME + text.removeprefix(own)
            return self._watch.temporary.name_of(text) or mirror.location(text)

        return rename

    def _with_files_noted(
        self,
        strings: list[bytes],
        found: list[FileDigest],
        call: Call,
        rename: Callable[[str], str],
    ) -> list[bytes]:
        """A file counts by its content, wherever it is."""
        texts = [os.fsdecode(each) for each in strings]
        named = {text: self._files_named(text, call) for text in _spread(texts)}
        paths = [path for each in named.values() for path in each]
        chosen = _spread(paths)
        for path in chosen:
            name = "" if self._watch.has_written(path) else os.path.basename(path)
            budget = _MAX_REMOTE_BYTES if "://" in path else _MAX_BYTES
            found.append([name, self._digest(path, budget // len(chosen))])
        return [
            b"%d files" % len(named[text]) if named.get(text) else os.fsencode(rename(text))
            for text in texts
        ]

    def _files_named(self, text: str, call: Call) -> list[str]:
        """By a path, a pattern, or a folder's path from which the pipeline makes others."""
        if not re.fullmatch(r"[^\0\n\udc80-\udcff]{1,4096}", text) or re.fullmatch(r"[\W_]*", text):
            return []
        try:
            if tf.io.gfile.isdir(text):
                is_around = places.is_within(
                    os.path.realpath(call.estimator.model_dir), os.path.realpath(text)
                )
                if is_around or "/" not in text:
                    return []
                below = (os.path.join(at, n) for at, _, ns in tf.io.gfile.walk(text) for n in ns)
                return sorted(below)
            is_pattern = re.search(r"[*?[]", text) and not tf.io.gfile.exists(text)
            found = tf.io.gfile.glob(text) if is_pattern else [text] * tf.io.gfile.exists(text)
            return sorted(found)
        except tf.errors.OpError:
            return []

    def _digest(self, path: str, share: int) -> str | None:
        try:
            status = tf.io.gfile.stat(path)
            is_local = "://" not in path
            if is_local and (not os.path.isfile(path) or file_versions.is_placeholder(path)):
                return None
            key = path, status.length, file_versions.stamp_of(path) or status.mtime_nsec, share
            if key not in self._digests:
                self._digests[key] = _read_digest(path, status.length, share)
            return self._digests[key]
        except tf.errors.NotFoundError:
            return "missing"
        except (tf.errors.OpError, OSError):
            return None


def _read_digest(path: str, size: int, share: int) -> str:
    digest, blocks = hashlib.sha256(b"%d " % size), max(share // _BLOCK_BYTES, 2)
    starts: Iterable[int] = range(0, size, _BLOCK_BYTES)
    if size > blocks * _BLOCK_BYTES:
        starts = ((size - _BLOCK_BYTES) * number // (blocks - 1) for number in range(blocks))
    with tf.io.gfile.GFile(path, "rb") if "://" in path else open(path, "rb") as file:
        for start in starts:
            file.seek(start)
            digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:24]


def _spread(paths: list[str]) -> list[str]:
    limit = _MAX_REMOTE_FILES if paths and "://" in paths[0] else _MAX_FILES
    return paths[:: -(-len(paths) // limit) or 1]


def _has_dataset(result: Any) -> bool:
    return any(isinstance(part, tf.data.Dataset) for part in tf.nest.flatten(result))


def _in_brackets(name: str) -> str:
    return f" ({name})" if name else ""
