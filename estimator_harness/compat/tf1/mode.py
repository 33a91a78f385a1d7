"""Turns TensorFlow 1 mode on, for the rest of the process."""

import sys
from types import ModuleType

import wrapt

from estimator_harness.compat.restore import import_redirects, keras2
from estimator_harness.compat.restore.import_redirects import Importer
from estimator_harness.compat.tf1 import importers, python_names, requirements
from estimator_harness.errors import UsageError

_has_switched = False


def enable_tf1() -> None:
    """Makes `import tensorflow` give TensorFlow 1.15's interface and behaviour.

    Call it before that import, in the model's file. It lasts for the rest of the process.
    """
    caller = sys._getframe(1).f_globals
    around = requirements.packages_of_file(caller["__file__"]) if "__file__" in caller else ()
    enable(requirements.package_of(caller), *around)


def enable(*packages: str) -> None:
    """Does not import TensorFlow, since a script may first set the variables that it reads.

    Args:
        packages: These get TensorFlow 1, whatever their metadata and their source say.
    """
    was_enabled = is_enabled()
    importers.tf1_packages.update({"__main__", *packages})
    if was_enabled:
        return
    if holder := _holder_of_tf2():
        importers.tf1_packages.clear()
        raise UsageError(
            f"eh.enable_tf1() came too late: {holder} has already imported TensorFlow 2. Call it "
            "before `import tensorflow`, and before importing any module that does so."
        )
    wrapt.register_post_import_hook(_switch_behavior, "tensorflow")
    import_redirects.redirect("tensorflow", _choose)
    keras2.serve_as_keras()
    python_names.restore()


def is_enabled() -> bool:
    return bool(importers.tf1_packages)


def _switch_behavior(_: ModuleType) -> None:
    global _has_switched
    from estimator_harness.compat.tf1 import keras_cells, moved_names

    sys.modules["tensorflow"].compat.v1.disable_v2_behavior()
    moved_names.restore()
    keras_cells.restore_names()
    _has_switched = True


def _choose(importer: Importer) -> ModuleType | None:
    # TensorFlow's own import runs plug-ins and generated code, which need the real package.
    is_loading = "tensorflow" in sys.modules and not _has_switched
    if is_loading or not importers.gets_tf1(importer):
        return None
    import tensorflow  # noqa: F401  (first, since its import comes back to this function)

    from estimator_harness.compat.tf1 import interface

    return interface.tensorflow()


def _holder_of_tf2() -> str | None:
    """A module that should have got TensorFlow 1. That the harness has TensorFlow 2 is fine."""
    if "tensorflow" not in sys.modules:
        return None
    for name, module in list(sys.modules.items()):
        names = vars(module) if issubclass(type(module), ModuleType) else {}
        if any(map(_is_tf2_module, list(names.values()))) and importers.gets_tf1(names):
            return names.get("__file__") or name
    return None


def _is_tf2_module(value: object) -> bool:
    # Neither isinstance nor getattr, which would wake a lazy object.
    if not issubclass(type(value), ModuleType):
        return False
    name = str(vars(value).get("__name__")).replace("tensorflow._api.v2", "tensorflow")
    is_lazy_keras = vars(value).get("_tfll_mode", "v1") != "v1"
    is_generated = "_api/v2" in str(vars(value).get("__file__")) and ".compat" not in name
    return name == "tensorflow" or "api._v2" in name or is_generated or is_lazy_keras
