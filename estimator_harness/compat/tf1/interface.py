"""The module that `import tensorflow` gives to TensorFlow 1 code."""

import functools
from types import ModuleType

import tensorflow as tf

from estimator_harness.compat.restore.module_view import ModuleView
from estimator_harness.compat.tf1 import private_modules
from estimator_harness.compat.tf1.contrib import modules as contrib

# Code that branches on the version must take the branch that fits the interface it has.
VERSION = "1.15.5"


@functools.cache
def tensorflow() -> ModuleType:
    v1 = tf.compat.v1
    # Half-migrated scripts import `tensorflow.compat.v1 as tf`, and still write `tf.contrib`.
    v1.contrib = contrib.module("")
    version = ModuleView("tensorflow.version", v1.version)
    vars(version)["VERSION"] = VERSION
    computed = {
        name: functools.partial(private_modules.module, name)
        for name in ("compiler", "core", "python", "tools")
    }
    computed["pywrap_tensorflow"] = functools.partial(
        private_modules.module, "python.pywrap_tensorflow"
    )
    view = ModuleView("tensorflow", v1, computed=computed)
    vars(view).update(
        __version__=VERSION,
        VERSION=VERSION,
        version=version,
        compat=tf.compat,
        __file__=tf.__file__,
        __path__=tf.__path__,
        __spec__=tf.__spec__,
    )
    return view
