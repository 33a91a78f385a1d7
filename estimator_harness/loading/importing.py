"""Imports a model's file, so that it finds its siblings and no other model's."""

import contextlib
import functools
import gc
import hashlib
import importlib
import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Container, Iterator
from pathlib import Path
from types import ModuleType

import wrapt

# The folders that were put on sys.path for models.
_folders: set[str] = set()
# Each imported file's checksum at the time, by which an edit is seen.
_checksums: dict[Path, str] = {}
# The harness and the standard library.
_LIBRARY_DIRS = (Path(__file__).resolve().parents[1], Path(sysconfig.get_path("stdlib")).resolve())
# Installed packages, and the code that AutoGraph writes.
_INSTALLED = re.compile(r"[/\\]((site|dist)-packages[/\\]|__autograph_generated_file)")


def checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def real_path(path: Path) -> Path:
    """Follows links, but not out of Bazel's runfiles: generated siblings are only there."""
    absolute = Path(os.path.abspath(path))
    is_runfile = any(part.endswith(".runfiles") for part in absolute.parts)
    return absolute if is_runfile else path.resolve()


def file_of(module: ModuleType | None) -> Path | None:
    # Not getattr, which would wake a lazy module.
    name = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return real_path(Path(name)) if isinstance(name, str) and Path(name).is_file() else None


def local_sources(root: Path, *, skipped: Container[str] = ()) -> dict[str, str]:
    """The checksums of the user's own loaded modules, by their paths relative to `root`.

    The main program is left out: it is either the model itself, or only starts the run. So are
    the modules whose names are `skipped`.
    """
    sources = {}
    for name, module in list(sys.modules.items()):
        if name in skipped:
            continue
        given = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if name in ("__main__", "__mp_main__") or not isinstance(given, str):
            continue
        if _is_user_code(given) and (file := file_of(module)):
            sources[os.path.relpath(file, real_path(root))] = checksum(file)
    return dict(sorted(sources.items()))


@functools.cache  # TensorFlow brings thousands of modules, and a run asks about each several times.
def _is_user_code(file: str) -> bool:
    if _INSTALLED.search(file):
        return False
    return not any(map(Path(file).resolve().is_relative_to, _LIBRARY_DIRS))


@contextlib.contextmanager
def gc_frozen() -> Iterator[None]:
    """Keeps the garbage collector off the objects of TensorFlow's import, which stay for good.

    It would walk them in each full collection, and for about a second at exit.
    """
    if "tensorflow" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def gc_frozen_for_a_script() -> Iterator[None]:
    """Like `gc_frozen`, for a block that imports TensorFlow itself and then goes on.

    The script's first objects are frozen too. They thaw at its end, so that its files are flushed.
    """
    if "tensorflow" in sys.modules:
        yield
        return
    thresholds = gc.get_threshold()
    without_full_collections = *thresholds[:2], 2**30

    def freeze(_: object = None) -> None:
        if gc.get_threshold() == without_full_collections:  # The script may have set its own.
            gc.set_threshold(*thresholds)
            gc.freeze()

    gc.set_threshold(*without_full_collections)
    wrapt.register_post_import_hook(freeze, "tensorflow")
    try:
        yield
    finally:
        freeze()
        gc.unfreeze()


@contextlib.contextmanager
def own_search_path() -> Iterator[None]:
    """Takes the folders that a model's import adds to `sys.path` off it again."""
    former = list(sys.path)
    try:
        yield
    finally:
        sys.path[:] = former


def import_file(path: Path) -> ModuleType:
    package = _enclosing_packages(path)[::-1]
    root = path.parents[len(package)]
    for folder in (root, path.parent):
        _search_first(folder)
    current = checksum(path)
    module = _loaded_from(path)
    if module is not None and _checksums.setdefault(path, current) == current:
        return module
    if package:
        importlib.import_module(".".join(package))
        name = ".".join([*package, path.stem])
    else:
        name = f"_model_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # From the source: cached bytecode misses an edit of the same size within a second.
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    _checksums[path] = current
    return module


def _enclosing_packages(path: Path) -> list[str]:
    names = []
    for folder in path.parents:
        if not (folder.name.isidentifier() and (folder / "__init__.py").is_file()):
            break
        names.append(folder.name)
    return names


def _loaded_from(path: Path) -> ModuleType | None:
    for module in list(sys.modules.values()):
        name = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if isinstance(name, str) and name.endswith(path.name) and file_of(module) == path:
            return module
    return None


def _search_first(folder: Path) -> None:
    """Puts a folder first on sys.path, and forgets other models' modules that would shadow it."""
    own = {entry.name.removesuffix(".py") for entry in folder.iterdir()}
    others = [Path(other) for other in _folders if other != str(folder)]
    for name in [name for name in sys.modules if name.partition(".")[0] in own]:
        file = file_of(sys.modules[name])
        top = name.partition(".")[0]
        homes = [home for other in others for home in (other / top, other / f"{top}.py")]
        if file is not None and any(map(file.is_relative_to, homes)):
            del sys.modules[name]
    _folders.add(str(folder))
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    importlib.invalidate_caches()


def imports(file: Path, package: str) -> bool:
    """Whether a file has an import of that package, found without running the file."""
    return bool(re.search(rb"(?m)^\s*(import|from)\s+%b\b" % package.encode(), file.read_bytes()))
