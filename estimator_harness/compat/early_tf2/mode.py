"""Puts the names back for the length of a script.

Nothing here imports TensorFlow, since the script may first set the variables that it reads. The
patches wait until the script has imported it, and those of Keras until Keras has been loaded.
"""

import contextlib
from collections.abc import Iterator
from types import ModuleType

import wrapt

from estimator_harness.compat.early_tf2 import data_options, keras_modules


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    has_ended = False  # A hook can't be withdrawn.

    def patch_tensorflow(_: ModuleType) -> None:
        if not has_ended:
            from estimator_harness.compat.early_tf2 import names

            patches.enter_context(names.in_tensorflow())

    def patch_keras(_: ModuleType) -> None:
        if not has_ended:
            from estimator_harness.compat.early_tf2 import names, optimizers

            patches.enter_context(names.in_keras())
            patches.enter_context(optimizers.following_their_use())

    with contextlib.ExitStack() as patches:
        try:
            patches.enter_context(data_options.accepted())
            wrapt.register_post_import_hook(patch_tensorflow, "tensorflow")
            wrapt.register_post_import_hook(patch_keras, keras_modules.package())
            yield
        finally:
            has_ended = True
