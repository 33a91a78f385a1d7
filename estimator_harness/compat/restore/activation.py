"""Brings tf.estimator back, now if TensorFlow is loaded and otherwise as soon as it is."""

import os
import sys
from types import ModuleType

import wrapt

from estimator_harness.compat import missing_names, versions

# The launchers' variables for a worker's rank. `cluster` knows them too, but is a layer above.
_RANK_VARIABLES = ("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


def activate() -> None:
    version = versions.installed_tensorflow()
    if version is not None and not versions.has_estimator(version):
        # Read by TensorFlow's import, which then never loads Keras 3. It breaks 2.15.
        os.environ["TF_USE_LEGACY_KERAS"] = "1"
    wrapt.register_post_import_hook(_complete_tensorflow, "tensorflow")


@missing_names.explained()
def _complete_tensorflow(_: ModuleType) -> None:
    version = sys.modules["tensorflow"].__version__
    versions.check_tensorflow(version)
    if versions.has_estimator(version):
        return
    versions.check_companions(version)
    if all(os.environ.get(name, "0") == "0" for name in _RANK_VARIABLES):
        versions.warn_if_untested()

    from estimator_harness.compat.restore import keras3_guard, namespaces, removed_modules

    removed_modules.install()
    namespaces.install()
    keras3_guard.install()
