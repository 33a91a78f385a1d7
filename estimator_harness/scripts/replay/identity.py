"""What makes a call the same call: its arguments, its params, its input pipeline and its files."""

import contextlib
import dataclasses
import hashlib
import itertools
import os
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import psutil
import tensorflow as tf

from estimator_harness.compat.patches.file_events import Access
from estimator_harness.compat.patches.script_calls import Call
from estimator_harness.compat.private import datasets, estimators
from estimator_harness.compat.private import hooks as stock_hooks
from estimator_harness.graphs import identity as pipelines
from estimator_harness.objects.fingerprint import Fingerprints
from estimator_harness.scripts.replay.file_watch import FileWatch
from estimator_harness.storage import input_files, stores
from estimator_harness.storage.scripts import places

_SHOWN_ARGUMENTS = (
    "steps",
    "max_steps",
    "name",
    "predict_keys",
    "yield_single_examples",
    "as_text",
)
_PATH_ARGUMENTS = ("checkpoint_path", "export_dir_base", "ckpt_dir_or_file", "checkpoint_dir")
_EXPORT_ARGUMENTS = ("input_receiver_fn_map", "assets_extra")
# Files that an op or a C library reads unobserved. A path to one is compared by the file's content.
_READ_UNSEEN = re.compile(r"vocab[^/]*$|\.(h5|hdf5|nc|parquet|arrow|feather|db|sqlite3?)$")
_MAX_PATH_LENGTH = 4096

# A file's name, or "" if the script has written it, and its digest, or None if it can't be known.
FileDigest = list[Any]


@dataclasses.dataclass
class CallIdentity:
    call: str
    params: str
    # The versions of TensorFlow and Python. Other versions build other ops from the same input_fn.
    versions: str = ""
    pipeline: str = ""
    data: str = ""
    files: list[FileDigest] = dataclasses.field(default_factory=list)
    # The files that the pipeline's Python has opened, and patterns for what it has listed.
    opened: dict[str, str | None] = dataclasses.field(default_factory=dict)

    def other_arguments(self, former: "CallIdentity") -> str | None:
        if self.call != former.call:
            return f"calls {self.call} where it called {former.call}"
        return (
            f"calls {self.call} with other params or settings than"
            if self.params != former.params
            else None
        )

    def other_input(self, former: "CallIdentity") -> str | None:
        for new, old in itertools.zip_longest(self.files, former.files):
            if not (new and old and _is_same_file(new, old)):
                return f"calls {self.call} on other data{_in_brackets((new or old)[0])} than"
        for path, digest in former.opened.items():
            if not input_files.is_same(self.opened.get(path), digest):
                return f"calls {self.call} on other data ({path}) than"
        is_comparable = self.versions == former.versions
        if self.data != former.data or (is_comparable and self.pipeline != former.pipeline):
            return f"calls {self.call} with another input pipeline than"
        return None


class Identities:
    """Computes the identities of calls. Reads each file and large object once, until it changes."""

    def __init__(self, watch: FileWatch) -> None:
        self._watch, self._fingerprints = watch, Fingerprints()
        self._files = input_files.InputFiles(psutil.Process().create_time())
        self._canned: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def of(self, kind: str, call: Call) -> CallIdentity:
        """Returns the part of the identity that is known before the input_fn is called."""
        given, rename = call.arguments, self._renaming(call)
        shown = [
            f"{name}={given[name]}" for name in _SHOWN_ARGUMENTS if given.get(name) is not None
        ]
        shown += filter(None, map(stock_hooks.step_limit, given.get("hooks") or ()))
        for path in filter(None, map(given.get, _PATH_ARGUMENTS)):
            shown.append(rename(os.path.abspath(os.fsdecode(path))))
        if call.estimator is None:
            return CallIdentity(f"{call.method.__name__}({', '.join(shown)})", "")
        settings = [estimators.given_params(call.estimator), self._canned_settings(call)]
        digest = self._fingerprint(call, settings, with_settings=True)
        digest += self._fingerprint(call, [given.get(name) for name in _EXPORT_ARGUMENTS])
        return CallIdentity(f"{kind}({', '.join(shown)})", digest)

    def _canned_settings(self, call: Call) -> str:
        """Fingerprints a canned Estimator's model_fn, which holds its settings.

        The result is cached, since training changes the optimizer's fields.
        """
        if estimators.is_canned(call.estimator) and call.estimator not in self._canned:
            model_fn = estimators.given_model_fn(call.estimator)
            self._canned[call.estimator] = self._fingerprint(call, [model_fn], with_settings=True)
        return self._canned.get(call.estimator, "")

    def _fingerprint(self, call: Call, roots: list[Any], *, with_settings: bool = False) -> str:
        rename = self._renaming(call)

        def by_content(text: str) -> str:
            if len(text) < _MAX_PATH_LENGTH and _READ_UNSEEN.search(text) and os.path.isfile(text):
                return str(self._files.digest(text, input_files.MAX_BYTES)).partition(" ")[0]
            return rename(text)

        return self._fingerprints.of(roots, rename=by_content, with_settings=with_settings)

    def add_input(self, identity: CallIdentity, call: Call, result: Any) -> bool:
        """Adds the input_fn's result or error to `identity`. Returns whether it calls Python."""
        roots, others, paths = [], [], []
        for part in tf.nest.flatten(result, expand_composites=not _has_dataset(result)):
            op = datasets.dataset_op(part) if isinstance(part, tf.data.Dataset) else None
            if op or tf.is_symbolic_tensor(part):
                roots.append(op or part.op)
            else:
                others.append(type(part) if isinstance(part, BaseException) else part)

        def note_files(strings: list[bytes]) -> list[bytes]:
            renamed, named = self._without_files(strings, call)
            paths.append(named)
            return renamed

        pipeline = pipelines.of(roots, note_files)
        if not pipeline.op_types.isdisjoint({"TextLineDataset", "CSVDatasetV2", "CSVDataset"}):
            paths += [input_files.listed_in(group) for group in paths]
        for path, digest in itertools.chain.from_iterable(map(self._files.of_all, paths)):
            name = "" if self._watch.has_written(path) else os.path.basename(path)
            identity.files.append([name, digest])
        others += pipeline.python_functions
        if "Placeholder" in pipeline.op_types:  # A queue runner or a hook feeds it.
            hooks = itertools.filterfalse(stock_hooks.is_stock, call.arguments["hooks"])
            others += [call.arguments["input_fn"], *hooks]
        identity.versions = f"{tf.__version__} {sys.version_info[:2]}"
        identity.pipeline = pipeline.digest + self._fingerprint(call, others)
        identity.data = pipeline.data_digest
        return bool(pipeline.python_functions)

    def _without_files(self, strings: list[bytes], call: Call) -> tuple[list[bytes], list[str]]:
        """Returns the strings with file paths masked, and the files, which count by content."""
        texts, rename = [os.fsdecode(string) for string in strings], self._renaming(call)
        folder = os.fspath(call.estimator.model_dir)
        named = {text: input_files.named_by(text, folder) for text in input_files.spread(texts)}
        is_a_list_of_files = all(files == [text] for text, files in named.items())
        paths = (
            texts if is_a_list_of_files else [path for files in named.values() for path in files]
        )
        renamed = [b"file" if named.get(text) else os.fsencode(rename(text)) for text in texts]
        return renamed, paths

    def add_opened(self, identity: CallIdentity, call: Call, seen: Mapping[str, Access]) -> bool:
        """Adds the paths that the input's Python read or listed. Returns whether any is new."""
        read = [path for path, access in seen.items() if access is Access.READ]
        patterns = {
            f"{folder}/*{os.path.splitext(path)[1]}"
            for folder in seen.keys() - read
            for path in read
            if os.path.dirname(path) == folder
        }
        count = len(identity.opened)
        self.add_names(identity, call, map(self._renaming(call), [*sorted(patterns), *read]))
        return len(identity.opened) > count

    def add_names(self, identity: CallIdentity, call: Call, names: Iterable[str]) -> None:
        """Adds the named files' digests to `identity.opened`. Later files get fewer bytes."""
        known = places.Places(os.path.realpath(call.estimator.model_dir), self._watch.temporary)
        for name in names:
            if name not in identity.opened and len(identity.opened) < input_files.MAX_FILES:
                path, share = (
                    known.path_of(name),
                    input_files.MAX_BYTES // (len(identity.opened) + 1) ** 2,
                )
                is_pattern = path is not None and os.path.basename(path).startswith("*")
                digest = (
                    _of_listing(path)
                    if path and is_pattern
                    else path and self._files.digest(path, share)
                )
                identity.opened[name] = digest

    def _renaming(self, call: Call) -> Callable[[str], str]:
        """Returns a function that makes paths comparable between processes.

        A model_dir may move, and each process has its own temporary files.
        """
        folder = os.fspath(call.estimator.model_dir) if call.estimator else self._watch.home
        folders = {os.path.abspath(folder), os.path.realpath(folder)} if folder else set()
        folders |= {stores.location(local) for local in folders}

        def rename(text: str) -> str:
            if len(text) > _MAX_PATH_LENGTH or "/" not in text:
                return text
            if own := next(
                (candidate for candidate in folders if places.is_within(text, candidate)), None
            ):
                return places.HOME + text.removeprefix(own)
            return self._watch.temporary.name_of(text) or stores.location(text)

        return rename


def _of_listing(pattern: str) -> str | None:
    folder, ending = os.path.dirname(pattern), os.path.basename(pattern).removeprefix("*")
    with contextlib.suppress(OSError):
        names = sorted(name for name in os.listdir(folder) if os.path.splitext(name)[1] == ending)
        return hashlib.sha256(repr(names).encode(errors="replace")).hexdigest()[:24]
    return None


def _is_same_file(new: FileDigest, old: FileDigest) -> bool:
    has_other_name = new[0] and old[0] and new[0] != old[0]
    return not has_other_name and input_files.is_same(new[1], old[1])


def _has_dataset(result: Any) -> bool:
    return any(isinstance(part, tf.data.Dataset) for part in tf.nest.flatten(result))


def _in_brackets(name: str) -> str:
    return f" ({name})" if name else ""
