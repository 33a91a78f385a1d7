"""The ops that the loop adds to a training graph. They serve every call that runs on it."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from estimator_harness.compat.private import hooks as stock_hooks
from estimator_harness.compat.tf_types import Session
from estimator_harness.estimator import seeding
from estimator_harness.estimator.checkpointing import variables
from estimator_harness.estimator.checkpointing.snapshot import Snapshot
from estimator_harness.estimator.checks import replicas
from estimator_harness.estimator.checks.nan_loss import NanTracer
from estimator_harness.estimator.hooks.hook_runner import watches_steps
from estimator_harness.estimator.input.input_fns import ModelInput
from estimator_harness.estimator.input.iterator_state import IteratorState
from estimator_harness.estimator.input.passes import PassCounter
from estimator_harness.estimator.plan import ModelPlan
from estimator_harness.estimator.train_graph import ModelGraph, TrainGraph
from estimator_harness.graphs import ancestry, determinism
from estimator_harness.storage.meta_graph import MetaGraph


class LoopOps:
    """Made once the hooks have added their ops, while the graph can still be changed."""

    def __init__(self, planned: ModelPlan, model: ModelGraph, source: ModelInput) -> None:
        plan, hooks = planned.plan, planned.all_hooks
        config, collective = plan.config, plan.collective
        self.model, self.source = model, source
        self.has_own_hooks = not all(map(stock_hooks.is_stock, hooks))
        self._own_objects = variables.of_this_worker(
            model, collective.rank, has_hooks=self.has_own_hooks
        )
        self.omitted = variables.OmittedVariables(model.spec.scaffold)
        own_code = self.has_own_hooks, self.has_own_hooks or _gets_the_session(planned, model)
        # So that the model's graph is the same on all workers.
        everyone = collective.all_gather_object("own code", own_code)
        has_hooks, is_shared = map(any, zip(*everyone, strict=True))
        self.graph = TrainGraph(model, plan, has_hooks=has_hooks, is_shared=is_shared)
        self.saved_state = variables.saved_state(self._own_objects) | model.tables.state
        self.python = seeding.TrainingPython(
            ancestry.ancestors(filter(None, [self.graph.train_op, source.initializer])),
            model_ops=model.ops - model.input_ops,
        )
        self.iterator_state = IteratorState(source, config.input_resume)
        self.broadcast = replicas.broadcast_op(model.variables, collective)
        self.drift = replicas.DriftCheck(
            model.variables, collective, bit_exact=config.deterministic
        )
        # Set once there is one. A graph never gets a second.
        self.session: Session = None
        self.has_had_steps = False
        # How many ops have been examined for what keeps a resume from being exact, and the causes.
        self.examined: tuple[int, list[str]] = 0, []
        # The steps that the session has prepared, by their fetches.
        self.callables: dict[Hashable, Callable[[], Any]] = {}

    def finish(self, planned: ModelPlan) -> None:
        """Call it once nothing else will change the model's ops."""
        plan, collective = planned.plan, planned.plan.collective
        self.worker_variables = variables.WorkerVariables(
            self._own_objects, plan.saved_folder, collective.size
        )
        if plan.config.deterministic:
            determinism.make_runnable(self.model.spec.loss.graph)
        self.tracer = self._nan_tracer(planned)
        is_counted = plan.max_steps is not None and collective.rank == 0
        self.pass_counter = PassCounter(self.source) if is_counted else None
        self.graph.finish(collective, plan.config, plan.state.first_step)

    def _nan_tracer(self, planned: ModelPlan) -> NanTracer | None:
        model, hooks = self.model, planned.all_hooks
        # With a loss scale, a step whose loss is not finite is skipped.
        if model.batch or planned.plan.distribution.kind or self.graph.overflows is not None:
            return None
        # A hook of the user's may run or feed an update without the loss.
        guards = all(stock_hooks.is_stock(hook) or not watches_steps(hook) for hook in hooks)
        return NanTracer(model.spec.loss, self.source.named_tensors, model.ops, guards=guards)

    @functools.cached_property
    def step_value(self) -> tf.Tensor:
        return self.graph.global_step.read_value()

    @functools.cached_property
    def snapshot(self) -> Snapshot | None:
        return Snapshot.of(self.session, self.model.spec.scaffold.saver)

    @functools.cached_property
    def meta_graph(self) -> MetaGraph:
        return MetaGraph(self.session.graph, self.model.spec.scaffold.saver)


def _gets_the_session(planned: ModelPlan, model: ModelGraph) -> bool:
    """Whether a scaffold or a saving listener of the user's can run ops."""
    scaffold = model.spec.scaffold
    starts = scaffold.init_fn, scaffold.init_op, scaffold.local_init_op
    listeners = [*planned.listeners, *stock_hooks.listeners_in(planned.all_hooks)]
    return any(start is not None for start in starts) or not all(
        map(stock_hooks.is_stock, listeners)
    )
