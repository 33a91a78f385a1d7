"""The state of one process of a managed script, from the script's first line to its last."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from estimator_harness.cluster.collective import Collective
from estimator_harness.cluster.jobs import Cluster
from estimator_harness.config.schema import Config
from estimator_harness.scripts.randomness import Randomness
from estimator_harness.scripts.turns import Turns
from estimator_harness.signals import StopSignal
from estimator_harness.storage.scripts.bucket_paths import BucketPaths
from estimator_harness.storage.scripts.portable_paths import key_of, movable_folder

if TYPE_CHECKING:
    from estimator_harness.objects.checksums import Checksums
    from estimator_harness.objects.state import ObjectState
    from estimator_harness.scripts.request import ScriptRequest

# Runs the script again from its first line. Takes the new request and the reason.
Restart = Callable[["ScriptRequest", str], NoReturn]


@dataclasses.dataclass(kw_only=True)
class Process:
    # A resume puts the recorded seed and mode in it, where the user has given none.
    request: ScriptRequest
    collective: Collective
    # The cluster in TF_CONFIG when the script began, if its tasks are the workers.
    cluster: Cluster | None
    turns: Turns
    paths: BucketPaths
    randomness: Randomness
    # Entered for each call of `train`.
    handling_signals: Callable[[], contextlib.AbstractContextManager[StopSignal]]
    # Ends the process with this error, or None for success, and runs no more of the script.
    exit: Callable[[BaseException | None], NoReturn]
    # The files that are read in place of `checkpoint` files, by folder.
    pointer_overrides: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def config(self) -> Config:
        return self.request.config

    def adopt(self, config: Config) -> None:
        """Switches to a recorded config. Its seed is only right if nothing has been drawn yet."""
        self.request = dataclasses.replace(self.request, config=config)
        if config.seed != self.randomness.seed:
            self.randomness.reseed(config.seed)

    def object_state(self, roots: Iterable[Any], kind: str) -> ObjectState:
        from estimator_harness.objects.state import ObjectState

        folder = movable_folder()
        return ObjectState(roots, kind=kind, checksums=self._checksums, movable_folder=folder)

    @functools.cached_property
    def _checksums(self) -> Checksums:
        from estimator_harness.objects.checksums import Checksums

        return Checksums()

    @contextlib.contextmanager
    def reading_as_pointer(self, folder: str, file: str) -> Iterator[None]:
        self.pointer_overrides[key_of(folder)] = file
        try:
            yield
        finally:
            del self.pointer_overrides[key_of(folder)]
