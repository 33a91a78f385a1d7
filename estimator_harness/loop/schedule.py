"""Says what is due at a step. It has no state, so all workers and restarts agree."""

import dataclasses

from estimator_harness.loop.state import EARLY_STOPPING, MAX_STEPS, RunState


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    max_steps: int | None
    report_every: int
    validate_every: int | None
    checkpoint_every: int | None
    summarize_every: int | None
    # Early stopping: how many validations in a row may fail to improve.
    patience: int | None = None
    # Other steps after which the loop must pause.
    pauses: tuple[int, ...] = ()
    # Where an update counts for several steps, an event falls on the update that passes its step.
    increment: int = 1

    def is_last(self, step: int) -> bool:
        return self.max_steps is not None and step >= self.max_steps

    def stop_reason(self, state: RunState) -> str | None:
        if self.is_last(state.step):
            return MAX_STEPS
        return EARLY_STOPPING if state.is_out_of_patience(self.patience) else None

    def validates(self, step: int) -> bool:
        return self.is_last(step) or self._falls_on(step, self.validate_every)

    def reports(self, step: int) -> bool:
        return self.validates(step) or self._falls_on(step, self.report_every)

    def checkpoints(self, step: int) -> bool:
        return self.is_last(step) or self._falls_on(step, self.checkpoint_every)

    def checkpoints_between_validations(self) -> bool:
        every = self.checkpoint_every
        return bool(
            every and not self.is_last(every) and not self._falls_on(every, self.validate_every)
        )

    def summarizes(self, step: int) -> bool:
        """Whether the model's own summaries are taken: at steps 1, 101, ... as in Estimator."""
        return (
            self.summarize_every is not None and (step - 1) % self.summarize_every < self.increment
        )

    def next_event(self, step: int) -> int:
        """The first step after `step` at which something is due."""
        periods = filter(None, (self.report_every, self.validate_every, self.checkpoint_every))
        nearest = min(step + period - step % period for period in periods)
        later_pauses = [pause for pause in self.pauses if pause > step]
        return min(nearest, self.max_steps or nearest, *later_pauses)

    def _falls_on(self, step: int, period: int | None) -> bool:
        return period is not None and step > 0 and step % period < self.increment
