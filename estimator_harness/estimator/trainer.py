"""Calls `Estimator.train` once, checks the graph that it builds, and adds the control hook."""

import contextlib
from typing import Any

import tensorflow as tf

from estimator_harness.api.setup import InputCall
from estimator_harness.compat import estimators, seeds
from estimator_harness.compat import hooks as stock_hooks
from estimator_harness.embedding.graph_tables import TrainingTables
from estimator_harness.errors import Interrupted, RunError, UsageError
from estimator_harness.estimator import gradient_checks, hook_list, seeding, train_graph
from estimator_harness.estimator.control import ControlHook
from estimator_harness.estimator.first_steps import NEVER_ADVANCES
from estimator_harness.estimator.inputs import ModelInput
from estimator_harness.estimator.job import TrainingJob
from estimator_harness.estimator.session import TrainingSession
from estimator_harness.estimator.train_graph import ModelGraph
from estimator_harness.estimator.warm_start import WarmStart
from estimator_harness.gradients.gradient_path import GradientPath
from estimator_harness.graphs import ancestry
from estimator_harness.logs import logger
from estimator_harness.precision import policy


def train(job: TrainingJob) -> None:
    """Trains until the state has a stop reason. A signal raises Interrupted, after a save."""
    config, estimator = job.config, job.definition.estimator
    job.directory.prepare_model_dir(job.collective.rank, job.saved_step)
    path = GradientPath(
        job.collective,
        accumulate_steps=config.accumulate_steps,
        compress=config.gradient_compression,
        scale_setting=policy.scale_setting,
    )
    with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as in_model_fn:
        cleanup.callback(estimators.close_summary_writers, str(job.directory.path))
        cleanup.enter_context(seeds.marking_unseeded_ops())

        def build_input() -> tuple[ModelInput, estimators.CompleteSpec]:
            source = _training_input(job, cleanup)
            input_ops = set(tf.compat.v1.get_default_graph().get_operations())
            in_model_fn.enter_context(path.active())
            tables = TrainingTables(job.collective, config.seed)

            def complete_spec(spec: Any) -> Any:
                in_model_fn.close()
                if job.max_steps is not None:
                    source.repeat()
                tables.finish(spec)
                model = ModelGraph.of(spec, path, input_ops)
                return _with_control_hook(job, model, source, tables, cleanup)

            return source, complete_spec

        seeding.seed_globals(config.seed)
        estimators.train(estimator, job.definition.train_spec.input_fn, build_input)
    state = job.state
    if state.signal_number and not (state.stop_reason and state.is_validated):
        raise Interrupted(state.signal_number)


def _training_input(job: TrainingJob, cleanup: contextlib.ExitStack) -> ModelInput:
    estimator, input_fn = job.definition.estimator, job.definition.train_spec.input_fn
    call = InputCall(is_repeated=job.max_steps is not None)
    source = ModelInput(estimator, input_fn, tf.estimator.ModeKeys.TRAIN, job.setup, call)
    cleanup.callback(source.caches.close)
    size = job.collective.size
    if size > 1 and not (source.wrap_calls or job.setup.calls.has_wrapped_dataset):
        raise UsageError(
            f"With workers={size}, each would train on the same records. In the TrainSpec's "
            "input_fn, call context.wrap_dataset(dataset) after shuffle and repeat and before "
            "batch; pass shard_dataset=False if you shard it yourself."
        )
    return source


def _with_control_hook(
    job: TrainingJob,
    model: ModelGraph,
    source: ModelInput,
    tables: TrainingTables,
    cleanup: contextlib.ExitStack,
) -> Any:
    """Returns the EstimatorSpec to run."""
    spec, is_chief = model.spec, job.collective.rank == 0
    job.recorder.check_variables(train_graph.variable_signature() | tables.signature())
    given = [*job.definition.train_spec.hooks, *spec.training_hooks]
    all_given = [*spec.training_chief_hooks, *given]
    worker_state = _check(job, model, all_given)
    chief_hooks, hooks = (_adapted(job, each) for each in (spec.training_chief_hooks, given))
    chief_hooks = chief_hooks if is_chief else []
    warm_start = _warm_start(job, cleanup)
    control = ControlHook(
        lambda: TrainingSession(
            job,
            model,
            source=source,
            tables=tables,
            hooks=[*chief_hooks, *hooks],
            worker_state=worker_state,
            warm_start=warm_start,
            cleanup=cleanup,
        )
    )
    first_hooks = [control.opening_hook, *filter(None, [warm_start])]
    return spec._replace(
        training_chief_hooks=[*first_hooks, *chief_hooks], training_hooks=[*hooks, control]
    )


def _check(job: TrainingJob, model: ModelGraph, hooks: list[Any]) -> set[tf.Operation]:
    """Returns the trainable variables that are each worker's own state."""
    hook_list.refuse_waits_for_a_cluster(hooks, model.spec.loss.graph, job.state.step)
    has_own_hooks = not all(map(stock_hooks.is_stock, hooks))
    worker_state = gradient_checks.check(model, job.config, has_own_hooks=has_own_hooks)
    policy.warn_if_idle(ancestry.ancestors([model.spec.loss], control=False))
    global_step = tf.compat.v1.train.get_global_step()
    if not hooks and global_step.op not in ancestry.writers(model.ops):  # A hook might advance it.
        raise RunError(NEVER_ADVANCES)
    readers = ["A BestExporter"] * bool(job.exports.plan.when_better)
    readers += ["A stop_if_* hook"] * any(map(stock_hooks.stops_on_metric, hooks))
    for reader in readers if not job.config.validate_every else ():
        logger.warning(
            "%s acts on validations, and only the last step has one. Set validate_every.", reader
        )
    return worker_state


def _adapted(job: TrainingJob, hooks: Any) -> list[Any]:
    period = job.config.validate_every
    former_ends = [step for step in job.restarts if not period or step % period]
    return hook_list.adapted(hooks, eval_dir=str(job.eval_dir), ignored_steps=former_ends)


def _warm_start(job: TrainingJob, cleanup: contextlib.ExitStack) -> WarmStart | None:
    has_own = estimators.warm_start_settings(job.definition.estimator) is not None
    if job.saved_step is not None or not (has_own or job.config.warm_start):
        return None
    hook = WarmStart(job.config.warm_start, job.collective, has_own_settings=has_own)
    cleanup.callback(hook.release)
    return hook
