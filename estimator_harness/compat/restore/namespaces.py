"""Puts `estimator` and the Keras that it can use into each of TensorFlow's namespaces.

TensorFlow serves `import tensorflow.keras.layers` by adding the other package's folder to its
own `__path__`, and served `tensorflow.estimator` likewise. The same is done here.
"""

import functools
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

import wrapt
from tensorflow.python.util import lazy_loader

from estimator_harness.compat.patches import patching, table
from estimator_harness.compat.restore import keras_seeds

_KERAS_ALIASES = ("losses", "metrics", "optimizers", "initializers")
_LEGACY = "__internal__.legacy"


def install() -> None:
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    _forget_keras3_imports()
    keras_seeds.install()
    for name in dict.fromkeys(target.module for target in patching.targets_of(table.NAMESPACES)):
        wrapt.register_post_import_hook(functools.partial(_complete, name), name)


def _complete(name: str, _: ModuleType) -> None:
    module = sys.modules[name]
    api = "v1" if name.endswith("v1") else "v2"
    estimator = f"tensorflow_estimator.python.estimator.api._{api}.estimator"
    attributes = vars(module)
    _attach(module, "estimator", lazy_loader.LazyLoader("estimator", attributes, estimator))
    _search_first(module, _folder("tensorflow_estimator") / f"python/estimator/api/_{api}")

    # If TensorFlow was imported first, it has chosen Keras 3 for all of these.
    keras = _folder("tf_keras") / f"api/_{api}"
    _search_first(module, keras)
    _attach(module, "keras", lazy_loader.KerasLazyLoader(attributes, mode=api))
    if api == "v2":
        for alias in _KERAS_ALIASES:
            _attach_keras_part(module, alias, submodule=alias, api=api)
    else:
        _attach_keras_part(module, "layers", submodule=f"{_LEGACY}.layers", api=api)
        _attach_keras_part(module.nn, "rnn_cell", submodule=f"{_LEGACY}.rnn_cell", api=api)
        for holder in (module, module.nn):
            _search_first(holder, keras / "keras/__internal__/legacy")


def _attach_keras_part(module: ModuleType, name: str, *, submodule: str, api: str) -> None:
    loader = lazy_loader.KerasLazyLoader(vars(module), mode=api, submodule=submodule, name=name)
    _attach(module, name, loader)


def _attach(module: ModuleType, name: str, value: ModuleType) -> None:
    patching.override(module, **{name: value})
    if name not in getattr(module, "__all__", [name]):
        module.__all__.append(name)


def _search_first(module: ModuleType, folder: Path) -> None:
    others = [path for path in module.__path__ if path != str(folder)]
    patching.override(module, __path__=[str(folder), *others])


def _folder(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    assert spec is not None and spec.origin is not None, f"{package} was checked on activation"
    return Path(spec.origin).parent


def _forget_keras3_imports() -> None:
    """Makes the next `import tensorflow.keras...` load anew what an earlier one got wrong."""
    for name, module in list(sys.modules.items()):
        if name.startswith("tensorflow.") and ".keras" in name:
            file = Path(vars(module).get("__file__") or "")
            if "_tf_keras" in file.parts:
                del sys.modules[name]
