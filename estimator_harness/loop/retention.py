"""Which checkpoints a run keeps."""

from collections.abc import Sequence

from estimator_harness.config.schema import Config
from estimator_harness.loop.state import RunState

# The newest checkpoint, and one to fall back on if that is damaged.
_TO_RESUME_FROM = 2


def kept_steps(saved: Sequence[int], state: RunState, config: Config) -> set[int]:
    """Returns which of the `saved` steps, given in order, to keep.

    A finished run keeps the same steps however often it was interrupted.
    """
    regular = [step for step in saved if step not in state.interim_steps]
    kept = set(regular[-config.keep_latest :] if config.keep_latest else regular)
    if not state.stop_reason and config.keep_latest != 1:
        kept.update(saved[-_TO_RESUME_FROM:])
    return kept | {*saved[-1:], *state.hourly_steps, *state.steps_to_keep(config)}
