"""Calls `Estimator.train` once, checks the graph that it builds, and adds the control hook."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from estimator_harness.api import slot_size
from estimator_harness.api.setup import InputCall
from estimator_harness.compat.patches import secret_seeds
from estimator_harness.compat.private import estimators, seeds
from estimator_harness.compat.private import hooks as stock_hooks
from estimator_harness.embedding.graph_tables import TrainingTables
from estimator_harness.errors import Interrupted, UsageError
from estimator_harness.estimator import seeding, train_graph
from estimator_harness.estimator.checks import gradient_checks
from estimator_harness.estimator.control import ControlHook
from estimator_harness.estimator.hooks import hook_list
from estimator_harness.estimator.input import global_input
from estimator_harness.estimator.input.input_fns import ModelInput
from estimator_harness.estimator.job import TrainingJob
from estimator_harness.estimator.session import TrainingSession
from estimator_harness.estimator.train_graph import ModelGraph
from estimator_harness.estimator.workflow import Workflow
from estimator_harness.gradients.gradient_path import GradientPath
from estimator_harness.graphs import ancestry, fast_columns
from estimator_harness.precision import policy


def train(job: TrainingJob, workflow: Workflow) -> None:
    """Trains until the state has a stop reason, or raises Interrupted after a signal's save."""
    job.directory.check_is_shared(job.collective)
    config, estimator = job.config, workflow.estimator
    path = GradientPath(job.collective, workflow.scale_setting)
    with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as in_model_fn:
        cleanup.enter_context(seeding.for_unseeded_ops())
        cleanup.enter_context(secret_seeds.stream("training"))
        cleanup.enter_context(seeds.marking_unseeded_ops())

        def build_input() -> tuple[ModelInput, estimators.CompleteSpec]:
            source = workflow.build_input(functools.partial(_input, job, estimator, cleanup))
            input_ops = set(tf.compat.v1.get_default_graph().get_operations())
            in_model_fn.enter_context(path.active())
            in_model_fn.enter_context(fast_columns.active(config.fast_columns))
            batch = global_input.batch_of(job, source)
            if batch:
                source.features, source.labels = batch.value
                in_model_fn.enter_context(slot_size.multiplied(batch.parts, estimator))
            table_seed = seeding.table_seed(config.seed, estimator.config)
            tables = TrainingTables(job.collective, table_seed)

            def complete_spec(spec: Any) -> Any:
                in_model_fn.close()
                if job.max_steps is not None:
                    source.repeat()
                tables.finish(spec)
                model = ModelGraph.of(spec, path, input_ops, batch)
                return _with_control_hook(job, workflow, model, source, tables, cleanup)

            return source, complete_spec

        with estimators.training_with(estimator, build_input):
            workflow.call_train()
    if job.state.signal_number and not workflow.is_finished():
        raise Interrupted(job.state.signal_number)


def _input(
    job: TrainingJob, estimator: Any, cleanup: contextlib.ExitStack, input_fn: Callable[..., Any]
) -> ModelInput:
    is_auto, size = job.config.auto_wrap, job.collective.size
    call = InputCall(is_sharded=not is_auto, is_repeated=job.max_steps is not None)
    source = ModelInput(estimator, input_fn, tf.estimator.ModeKeys.TRAIN, job.setup, call)
    cleanup.callback(source.caches.close)
    if size > 1 and is_auto and False in source.wrap_calls:
        raise UsageError(
            "With auto_wrap, every worker reads the whole batch and takes a slice, but the "
            "input_fn shards the data itself (shard_dataset=False). Choose one of the two."
        )
    if size > 1 and not (is_auto or source.wrap_calls or job.setup.calls.has_wrapped_dataset):
        raise UsageError(
            f"With workers={size}, each would train on the same records. In the TrainSpec's "
            "input_fn, call context.wrap_dataset(dataset) after shuffle and repeat and before "
            "batch; pass shard_dataset=False if you shard it yourself. Or set auto_wrap."
        )
    return source


def _with_control_hook(
    job: TrainingJob,
    workflow: Workflow,
    model: ModelGraph,
    source: ModelInput,
    tables: TrainingTables,
    cleanup: contextlib.ExitStack,
) -> Any:
    """Returns the EstimatorSpec to run."""
    spec = model.spec
    job.recorder.check_variables(train_graph.variable_signature() | tables.signature())
    given = [*workflow.hooks, *spec.training_hooks]
    all_given = [*spec.training_chief_hooks, *given]
    hook_list.refuse_waits_for_a_cluster(all_given, spec.loss.graph, job.state.step)
    has_own_hooks = not all(map(stock_hooks.is_stock, all_given))
    gradient_checks.check(model, has_own_hooks=has_own_hooks)
    global_input.check_readers(job, model)
    policy.warn_if_idle(ancestry.ancestors([spec.loss], control=False))
    workflow.check(model, all_given)
    chief_hooks, hooks = map(workflow.adapt_hooks, (spec.training_chief_hooks, given))
    chief_hooks = [] if job.collective.rank else chief_hooks
    control = ControlHook(
        lambda: TrainingSession(
            job,
            workflow,
            model,
            source=source,
            tables=tables,
            chief_hooks=chief_hooks,
            hooks=hooks,
            cleanup=cleanup,
        )
    )
    first_hooks = [control.opening_hook, *workflow.first_hooks(cleanup)]
    return spec._replace(
        training_chief_hooks=[*first_hooks, *chief_hooks], training_hooks=[*hooks, control]
    )
