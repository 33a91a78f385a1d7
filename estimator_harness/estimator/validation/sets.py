"""The main validation set and the named extra ones, validated as one."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from estimator_harness.api import determined
from estimator_harness.api.setup import TrialSetup
from estimator_harness.embedding.graph_tables import TrainingTables
from estimator_harness.errors import RunError, UsageError
from estimator_harness.estimator.validation.validator import Validator, check_metric
from estimator_harness.loading.definition import Definition
from estimator_harness.logs import logger
from estimator_harness.loop.state import RunState

_MAIN = ""


class ValidationSets:
    """Takes the arguments of a Validator, and makes one for each set."""

    def __init__(
        self,
        definition: Definition,
        setup: TrialSetup,
        tables: TrainingTables | None = None,
        **options: Any,
    ) -> None:
        self._config = setup.config
        self._validators: dict[str, Validator] = {}
        definitions = {_MAIN: definition}
        for name, spec in definition.extra_eval_specs.items():
            steps = functools.partial(determined.steps_of, setup.config, spec)
            definitions[name] = dataclasses.replace(
                definition, eval_spec=spec, validation_steps=steps, metric_aliases={}
            )
        with contextlib.ExitStack() as stack:
            for name, of_set in definitions.items():
                with _naming_the_set(name):
                    self._validators[name] = Validator(of_set, setup, tables, **options)
                stack.callback(self._validators[name].close)
            self.close = stack.pop_all().close
        self.own_random_state = self._validators[_MAIN].own_random_state

    @property
    def inexact_causes(self) -> list[str]:
        validators = self._validators.values()
        return [cause for validator in validators for cause in validator.inexact_causes]

    def check_can_rank(self) -> None:
        """Checks that the config's metric can choose the best step."""
        config = self._config
        names = [
            _full_name(name, metric)
            for name, validator in self._validators.items()
            for metric in validator.metric_names or ()
        ]
        if names:
            _check_distinct(names)
            check_metric(config.metric, names)
        for name, validator in self._validators.items():
            is_by_loss = config.metric == _full_name(name, "loss") and config.validate_every
            if is_by_loss and validator.loss_depends_on_workers:
                logger.warning(
                    "`%s` picks the best step, and it is the mean of the batches' losses, which "
                    "the input_fn makes otherwise for each number of workers. Let wrap_dataset "
                    "shard the validation input, or set `metric` to a per-example metric.",
                    config.metric,
                )

    def validate(
        self, prefix: str, is_aborted: Callable[[], bool] = lambda: False
    ) -> dict[str, Any]:
        """Scores the weights at `prefix`. All workers call it, and get the same result."""
        values = []
        for name, validator in self._validators.items():
            with _naming_the_set(name):
                found = validator.validate(prefix, is_aborted)
            values += [
                (_full_name(name, metric), value)
                for metric, value in found.items()
                if name == _MAIN or metric != "global_step"
            ]
        _check_distinct([name for name, _ in values])
        return dict(values)

    def prepare_next(self, state: RunState) -> None:
        for validator in self._validators.values():
            validator.prepare_next(state)


def _full_name(set_name: str, metric: str) -> str:
    return metric if set_name == _MAIN else f"{set_name}/{metric}"


def _check_distinct(names: list[str]) -> None:
    if len(set(names)) < len(names):
        name = max(names, key=names.count)
        raise UsageError(
            f"The model has a metric '{name}', and so has the validation set "
            f"'{name.partition('/')[0]}'. Rename the set."
        )


@contextlib.contextmanager
def _naming_the_set(name: str) -> Iterator[None]:
    try:
        yield
    except (UsageError, RunError) as error:
        if name != _MAIN:
            error.args = (f"In the validation set '{name}': {error}",)
        raise
