"""Which exports are due, and of which step."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from estimator_harness.loop.state import RunState, Validation


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportPlan:
    """The names of a run's exports, by when they are made."""

    at_end: Sequence[str] = ()
    # At the end of the run, these are exported once, as final exports.
    after_each_validation: Sequence[str] = ()
    # Each name has a function that says whether its second argument is better than its first.
    when_better: Mapping[str, Callable[[Validation, Validation], bool]] = dataclasses.field(
        default_factory=dict
    )

    def choose(self, state: RunState, current: Validation) -> dict[str, Validation]:
        """Returns the exports for which `current` is the best validation so far."""
        best = state.chosen_for_export
        return {
            name: current
            for name, is_better in self.when_better.items()
            if name not in best or is_better(best[name], current)
        }

    def due_in_training(self, state: RunState) -> list[tuple[str, Validation]]:
        if not state.is_validated:
            return []
        return [
            *self._of_last(self.after_each_validation, state, state.exported),
            *self._best(state),
        ]

    def due_at_end(self, state: RunState) -> list[tuple[str, Validation]]:
        names = [*self.at_end, *self.after_each_validation]
        return [*self._of_last(names, state, state.exported_at_end), *self._best(state)]

    def _of_last(
        self, names: Sequence[str], state: RunState, done: dict[str, int]
    ) -> list[tuple[str, Validation]]:
        last = state.last_validation
        assert last is not None
        return [(name, last) for name in names if done.get(name) != last.step]

    def _best(self, state: RunState) -> list[tuple[str, Validation]]:
        return [
            (name, best)
            for name, best in state.chosen_for_export.items()
            if name in self.when_better and state.exported.get(name) != best.step
        ]
