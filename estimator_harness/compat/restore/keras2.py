"""Makes a bare `import keras` give Keras 2, with the module paths that old scripts import."""

import functools
import importlib
from types import ModuleType
from typing import Any

from estimator_harness.compat.restore import import_redirects
from estimator_harness.compat.restore.import_redirects import Importer
from estimator_harness.compat.restore.module_view import MISSING, ModuleView, member, submodule
from estimator_harness.compat.tf1 import importers, requirements

# These import `keras` to find out what is installed, or are a Keras themselves.
_KEEP_THE_INSTALLED = {
    *("keras", "tf_keras", "tensorflow", "tensorflow_estimator", "estimator_harness"),
}
# The modules of Keras 2.0 to 2.8 whose classes and functions their package still has.
_MERGED_MODULES = {
    "backend": "tensorflow_backend",
    "engine": "network topology",
    "layers": """advanced_activations convolutional convolutional_recurrent core cudnn_recurrent
        embeddings local merge noise normalization pooling recurrent wrappers""",
    "utils": "data_utils generic_utils layer_utils np_utils vis_utils",
}


def serve_as_keras() -> None:
    """Lasts for the process, and does not import TensorFlow."""
    import_redirects.redirect("keras", _choose)


def _choose(importer: Importer) -> ModuleType | None:
    if requirements.package_of(importer) in _KEEP_THE_INSTALLED:
        return None
    if requirements.rules_out(importer, {"keras"}, major=2):
        return None
    return interface("v1" if importers.gets_tf1(importer) else "v2")


@functools.cache
def interface(api: str) -> ModuleType:
    """`tf.compat.<api>.keras`, and behind it the private modules that once were public."""
    import tensorflow as tf

    public = getattr(tf.compat, api).keras
    package = importlib.import_module(public.Model.__module__.partition(".")[0])
    view = _KerasView("keras", public, package.src)
    # `keras.engine` had the base classes, which are now public in these places.
    bases = ModuleView("keras.engine", public.layers, public.models)
    vars(bases)["get_source_inputs"] = public.utils.get_source_inputs
    engine = _KerasView("keras.engine", bases, package.src.engine)
    vars(view).update(__version__=package.__version__, src=package.src, engine=engine)
    return view


class _KerasView(ModuleView):
    def __init__(self, name: str, public: ModuleType | None, private: ModuleType | None) -> None:
        super().__init__(name, *filter(None, (public, private)))
        self._public, self._private = public, private

    def __getattr__(self, name: str) -> Any:
        is_merged = name in _MERGED_MODULES.get(self.__name__.removeprefix("keras."), "").split()
        public = self._public if is_merged else getattr(self._public, name, MISSING)
        if not isinstance(public, ModuleType):
            return super().__getattr__(name)
        private = self._private and (submodule(self._private, name) or member(self._private, name))
        private = private if isinstance(private, ModuleType) else None
        view = vars(self)[name] = _KerasView(f"{self.__name__}.{name}", public, private)
        return view
