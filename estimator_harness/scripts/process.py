"""What one process of a managed script has, from the script's first line to its last."""

import contextlib
import copy
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from estimator_harness.cluster.collective import Collective
from estimator_harness.scripts.bucket_paths import BucketPaths
from estimator_harness.scripts.calls import Outcome
from estimator_harness.scripts.portable_paths import in_working_copy
from estimator_harness.scripts.randomness import Randomness
from estimator_harness.scripts.request import ScriptRequest
from estimator_harness.scripts.turns import Turns
from estimator_harness.signals import StopSignal
from estimator_harness.storage import stock_checkpoints
from estimator_harness.storage.bucket import mirror


@dataclasses.dataclass(frozen=True, kw_only=True)
class Process:
    request: ScriptRequest
    collective: Collective
    turns: Turns
    paths: BucketPaths
    randomness: Randomness
    # Entered for each call of `train`.
    handling_signals: Callable[[], contextlib.AbstractContextManager[StopSignal]]
    # Ends the process with this error, or None for success, and runs no more of the script.
    exit: Callable[[BaseException | None], NoReturn]
    # The files that are read in place of `checkpoint` files, by folder.
    stand_ins: dict[str, str] = dataclasses.field(default_factory=dict)

    def take_over(self, outcome: Outcome, stateful: Sequence[Any]) -> Any:
        """Leaves the script as the call did, and returns or raises what that did."""
        from estimator_harness.scripts.object_state import ObjectState

        self.randomness.load(outcome.random)
        ObjectState(stateful).apply(outcome.objects)
        if outcome.error is not None:
            raise outcome.error
        return in_working_copy(copy.deepcopy(outcome.value))

    @contextlib.contextmanager
    def reading_as_pointer(self, folder: str, file: str) -> Iterator[None]:
        self.stand_ins[key_of(folder)] = file
        try:
            yield
        finally:
            del self.stand_ins[key_of(folder)]


def key_of(folder: str) -> str:
    """The same for all spellings of a folder."""
    is_in_bucket = stock_checkpoints.is_ours_to_read(folder)
    return os.path.realpath(mirror.local_path(folder) if is_in_bucket else folder)
