"""Runs a validation, with the result that `Estimator.evaluate` gives on the same weights."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.api.setup import TrialSetup
from estimator_harness.compat.patches import secret_seeds
from estimator_harness.compat.private import estimators, seeds
from estimator_harness.compat.tf_types import Hook, Session
from estimator_harness.embedding.graph_tables import TrainingTables
from estimator_harness.errors import RunError, UsageError, suggest
from estimator_harness.estimator import seeding
from estimator_harness.estimator.checks import mistakes
from estimator_harness.estimator.validation.graph import Sharing, ValidationGraph
from estimator_harness.loading.definition import EVAL_SPEC_DEFAULT_STEPS, Definition
from estimator_harness.logs import logger
from estimator_harness.loop.state import RunState

# An input that gives this many batches, with no limit set, is taken to be endless.
MAX_BATCHES = 100_000
# Larger arrays go to TensorBoard alone.
_MAX_RECORDED_VALUES = 1000


class Aborted(Exception):
    """A signal cut the validation short on some worker."""


@dataclasses.dataclass(frozen=True)
class _Limit:
    batches: int
    # Whether reaching the limit means that the input is endless.
    is_cap: bool


class Validator:
    """Builds its graph at once, so that a mistake in it shows before any training."""

    def __init__(
        self,
        definition: Definition,
        setup: TrialSetup,
        tables: TrainingTables | None = None,
        *,
        max_batches: int | None = None,
        training_calls_python: bool = False,
        has_exports: bool = False,
    ) -> None:
        # A training input that calls Python may draw random numbers at any time, from its threads.
        self._may_reseed = not training_calls_python
        self.inexact_causes: list[str] = []
        self._tables = tables
        self._definition = definition
        self._estimator = definition.estimator
        self._max_batches = max_batches
        self._spec = definition.eval_spec
        self._setup = setup
        self._is_aborted: Callable[[], bool] = lambda: False
        self._has_open_input = False
        self._sharing = Sharing.BATCHES if setup.collective.size > 1 else Sharing.NOT_AT_ALL
        with seeding.own_globals(setup.config.seed):
            untouched = seeding.globals_state()
            self._graph = self._build(self._spec.input_fn, self._spec.hooks)
            self._plan_sharding()
            if training_calls_python:
                self._graph.read_one_batch()
            draws = seeding.globals_state() != untouched
        self._is_endless = self._graph.is_endless()
        self._limit(self._steps())  # Refuses an endless input before any training.
        self._is_overridden = estimators.overrides_evaluate(self._estimator)
        cause = self._graph.cause_to_rebuild()
        if self._is_overridden:
            cause = "the Estimator overrides evaluate"
        self._is_resident = cause is None
        if cause:
            logger.info("Validation builds its graph anew each time, because %s.", cause)
        for warning in mistakes.in_validation(self._graph.ops):
            logger.warning("%s", warning)
        if (
            (cause or has_exports)
            and draws
            and training_calls_python
            and setup.config.validate_every
        ):
            self.inexact_causes.append(
                "validation draws from Python's or NumPy's global generator, which the training "
                "input may use too (give each its own np.random.default_rng(seed))"
            )

    @property
    def metric_names(self) -> list[str] | None:
        """The metrics' names, or None if the Estimator overrides `evaluate` and may add more."""
        return None if self._is_overridden else [*self._graph.values.keys() - {"global_step"}]

    @property
    def loss_depends_on_workers(self) -> bool:
        return self._sharing is Sharing.OWN_SHARDS and not self._graph.is_weighted

    def _build(self, input_fn: Callable[..., Any], hooks: Sequence[Hook]) -> ValidationGraph:
        with (
            seeding.isolated_rng(self._setup.config.seed),
            secret_seeds.stream("validation"),
            seeds.marking_unseeded_ops(),
        ):
            return ValidationGraph(
                self._definition, input_fn, hooks, self._setup, self._tables, sharing=self._sharing
            )

    def _plan_sharding(self) -> None:
        if self._sharing is Sharing.NOT_AT_ALL:
            return
        source, cause = self._graph.input, self._graph.state.cause_not_to_add()
        if False in source.wrap_calls:
            if cause:
                raise UsageError(
                    f"The workers' validation metrics can't be merged, because {cause}, and the "
                    "model shards the input itself. Let wrap_dataset shard it, or use "
                    "context.make_metric."
                )
            self._sharing = Sharing.OWN_SHARDS
        elif source.is_dealt and not cause:
            return
        else:
            if not source.is_dealt:
                cause = "its input_fn returns no Dataset that has been through context.wrap_dataset"
            logger.info("Every worker validates on the whole set, because %s.", cause)
            self._sharing = Sharing.NOT_AT_ALL
        self._graph.close()
        self._graph = self._build(self._spec.input_fn, self._spec.hooks)

    def _steps(self) -> int | None:
        steps = self._setup.config.validation_steps or self._definition.validation_steps()
        if steps is None and (self._is_endless or self._spec.steps != EVAL_SPEC_DEFAULT_STEPS):
            return self._spec.steps
        return steps

    def _limit(self, steps: int | None) -> _Limit:
        if steps is None and self._is_endless:
            raise UsageError(
                "The validation input never ends, and the EvalSpec's steps is None. "
                "Take the repeat() out of it, or set validation_steps."
            )
        if max_batches := self._max_batches:
            steps = min(steps or max_batches, max_batches)
        if steps is None:
            return _Limit(MAX_BATCHES + 1, is_cap=True)
        if self._sharing is Sharing.BATCHES:
            collective = self._setup.collective
            steps = len(range(collective.rank, steps, collective.size))
        return _Limit(steps, is_cap=False)

    def validate(
        self, prefix: str, is_aborted: Callable[[], bool] = lambda: False
    ) -> dict[str, Any]:
        """Scores the weights at `prefix`. All workers call it, and get the same result."""
        self._is_aborted = is_aborted
        self._has_open_input = True
        with self.own_random_state():
            return self._validate(prefix)

    def own_random_state(self) -> contextlib.AbstractContextManager[None]:
        """Keeps the user's Python from drawing numbers that training would have got."""
        seed = self._setup.config.seed
        return seeding.own_globals(seed) if self._may_reseed else contextlib.nullcontext()

    def _validate(self, prefix: str) -> dict[str, Any]:
        spec = self._spec
        if not self._is_overridden:
            return self._run_pass(spec.input_fn, self._steps(), spec.hooks, prefix)
        values = estimators.evaluate(
            self._estimator,
            self._run_pass,
            input_fn=spec.input_fn,
            steps=self._steps(),
            hooks=spec.hooks,
            checkpoint_path=prefix,
            name=spec.name,
        )
        return self._setup.collective.broadcast_object("evaluate's result", dict(values))

    def _run_pass(
        self, input_fn: Callable[..., Any], steps: int | None, hooks: Sequence[Hook], prefix: str
    ) -> dict[str, Any]:
        if not self._is_resident:
            self._graph.close()
            self._graph = self._build(input_fn, hooks)
        limit = self._limit(steps)
        collective = self._setup.collective

        def merge(session: Session, batches: int) -> None:
            everyone = collective.all_gather_object(
                "validated batches", (batches, self._is_aborted())
            )
            counts, aborts = zip(*everyone, strict=True)
            if any(aborts):
                raise Aborted
            _check_batches(counts, limit)
            if self._sharing is not Sharing.NOT_AT_ALL:
                self._graph.state.merge(session, collective)

        values = self._graph.run(prefix, limit.batches, self._is_aborted, merge)
        return collective.broadcast_object("validation's result", values)

    def prepare_next(self, state: RunState) -> None:
        """Uses the time until the next validation to make it start sooner."""
        if self._is_resident and self._has_open_input and not state.is_over:
            self._has_open_input = False
            self._graph.end_input_meanwhile()

    def close(self) -> None:
        self._graph.close()


def _check_batches(counts: Sequence[int], limit: _Limit) -> None:
    if not any(counts):
        raise RunError("The validation input is empty. Check the EvalSpec's input_fn and its data.")
    if limit.is_cap and limit.batches in counts:
        raise RunError(
            f"The validation input has not ended after {MAX_BATCHES:,} batches. If it is endless, "
            "or really that long, set validation_steps."
        )


def check_metric(metric: str, names: Sequence[str]) -> None:
    if metric not in names:
        raise UsageError(
            f"Config key 'metric' is '{metric}', which the model does not report."
            f"{suggest(metric, names)} Its metrics are: {', '.join(sorted(names))}."
        )


def recorded_metrics(values: dict[str, Any], metric: str | None = None) -> dict[str, Any]:
    """The numbers and small arrays among a validation's values, as plain Python."""
    arrays = {
        name: np.asarray(value)
        for name, value in values.items()
        if name != "global_step" and not tf.nest.is_nested(value)
    }
    metrics = {
        name: array.tolist()
        for name, array in arrays.items()
        if array.dtype.kind in "biuf" and array.size <= _MAX_RECORDED_VALUES
    }
    if metric is not None:
        check_metric(metric, [name for name in metrics if not arrays[name].ndim])
    return metrics
