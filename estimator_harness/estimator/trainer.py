"""Puts a call of `Estimator.train` on the loop: checks its graph, and adds the control hook.

with on_the_loop(plan, plan_model):
    estimator.train(input_fn)       # returns once the state has a stop reason, or after a signal
"""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from estimator_harness.api import slot_size
from estimator_harness.api.setup import InputCall
from estimator_harness.carrying.layouts import LayoutFinder
from estimator_harness.cluster import environment
from estimator_harness.compat.patches import secret_seeds
from estimator_harness.compat.private import estimators, seeds, sessions
from estimator_harness.compat.private import hooks as stock_hooks
from estimator_harness.compat.tf_types import EstimatorSpec, Hook, SessionConfig
from estimator_harness.embedding.graph_tables import TrainingTables
from estimator_harness.errors import UsageError
from estimator_harness.estimator import distribution, replica_graph, seeding, train_graph
from estimator_harness.estimator.checks import gradient_checks
from estimator_harness.estimator.control import ControlHook
from estimator_harness.estimator.distribution import Rebuild
from estimator_harness.estimator.hooks import hook_list
from estimator_harness.estimator.input import global_input
from estimator_harness.estimator.input.input_fns import ModelInput
from estimator_harness.estimator.loop_ops import LoopOps
from estimator_harness.estimator.plan import ModelPlan, Plan
from estimator_harness.estimator.session import TrainingSession
from estimator_harness.estimator.train_graph import ModelGraph
from estimator_harness.gradients.gradient_path import GradientPath
from estimator_harness.graphs import ancestry, fast_columns
from estimator_harness.loop.state import JOINED_BATCHES
from estimator_harness.precision import policy

# Takes the plan as the input has settled it, the built model, the chief's hooks and the others.
PlanModel = Callable[[Plan, ModelGraph, Sequence[Hook], Sequence[Hook]], ModelPlan]
# Takes the function that calls the input_fn, and calls it.
AroundInput = Callable[[Callable[[], ModelInput]], ModelInput]


@contextlib.contextmanager
def on_the_loop(
    plan: Plan, plan_model: PlanModel, *, around_input: AroundInput = lambda build: build()
) -> Iterator[None]:
    """The block calls `Estimator.train` with the input_fn alone. The hooks are in the plan."""
    config, estimator, chosen = plan.config, plan.estimator, plan.distribution
    path = GradientPath(plan.collective, plan.scale_setting)
    replicas = replica_graph.group_for(chosen, plan.collective)
    strategy = replica_graph.strategy_for(chosen, replicas)
    with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as in_model_fn:
        cleanup.enter_context(seeding.for_unseeded_ops())
        cleanup.enter_context(secret_seeds.stream("training"))
        cleanup.enter_context(seeds.marking_unseeded_ops())
        if chosen.cluster_config and strategy is None:
            cleanup.enter_context(replica_graph.aggregating(replicas))
        elif strategy is None:
            cleanup.enter_context(replica_graph.aggregating_one_task())

        def build_input() -> tuple[ModelInput, estimators.CompleteSpec]:
            if chosen.cluster_config:
                in_model_fn.enter_context(
                    estimators.seeing_cluster(estimator, chosen.cluster_config)
                )
            source = around_input(functools.partial(_input, plan, cleanup))
            settled = _settled_by_the_input(plan, source)
            source.batches = source.batches_for(chosen.local_replicas, in_order=replicas is None)
            input_ops = set(tf.compat.v1.get_default_graph().get_operations())
            if replicas:
                source.batches = replicas.connect(source.batches)
            in_model_fn.enter_context(path.active())
            # A strategy builds each replica on a thread of its own, with variables of another kind.
            in_model_fn.enter_context(fast_columns.active(config.fast_columns and not strategy))
            layout_finder = LayoutFinder()
            in_model_fn.enter_context(layout_finder.watching())
            if batch := global_input.batch_of(settled, source):
                source.batches = [batch.value]
                in_model_fn.enter_context(slot_size.multiplied(batch.parts, estimator))
            table_seed = seeding.table_seed(config.seed, estimator.config)
            tables = TrainingTables(plan.collective, table_seed)

            def complete_spec(spec: EstimatorSpec) -> EstimatorSpec:
                in_model_fn.close()
                if config.epochs:
                    source.repeat(config.epochs)
                elif plan.max_steps is not None:
                    source.repeat()
                tables.finish(spec)
                spec, replica_variables = replica_graph.finish(spec, settled.distribution, replicas)
                model = ModelGraph.of(
                    spec,
                    path=path,
                    tables=tables,
                    input_ops=input_ops,
                    batch=batch,
                    replicas=replicas,
                    replica_variables=replica_variables,
                    layouts=layout_finder.layouts(),
                )
                return _with_control_hook(settled, plan_model, model, source, cleanup)

            return source, complete_spec

        with estimators.training_with(estimator, build_input, strategy):
            yield


def run_again(plan: Plan, plan_model: PlanModel, ops: LoopOps) -> None:
    """Runs a call with no hooks on an earlier call's session, which has its weights and input."""
    session, coordinator = ops.session, tf.train.Coordinator()
    with session.graph.as_default(), contextlib.ExitStack() as cleanup:
        distribution.record(plan.distribution, plan.state)
        _record(plan, ops.model, ops.source)
        planned = plan_model(plan, ops.model, [], [])
        control = ControlHook(lambda: TrainingSession(planned, lambda: ops, cleanup))
        hooks = [control.opening_hook, *planned.first_hooks, control]
        for hook in hooks:
            hook.begin()
        for hook in hooks:
            hook.after_create_session(session, coordinator)
        for hook in hooks:
            hook.end(session)


def _settled_by_the_input(plan: Plan, source: ModelInput) -> Plan:
    """A trial that calls `wrap_dataset` has asked for the harness's own way to share out a step."""
    if plan.distribution.kind and (source.wrap_calls or plan.setup.calls.has_wrapped_dataset):
        if plan.distribution.kind != JOINED_BATCHES:
            raise Rebuild(distribution.GLOBAL_BATCH)
        shared = plan.distribution.as_kind(distribution.GLOBAL_BATCH, plan.collective)
        plan = dataclasses.replace(plan, distribution=shared)
    distribution.record(plan.distribution, plan.state)
    return plan


def spare_few_cores() -> bool:
    """Keeps idle threads from spinning, if they would take a core from those that have work.

    Returns whether that is so. Call it before the user's code builds anything.
    """
    if has_few := environment.inter_op_threads() <= 2:
        sessions.stop_eager_threads_spinning()
    return has_few


def for_this_worker(session_config: SessionConfig) -> SessionConfig:
    """A copy with this worker's choice of GPUs, which a session does not see by itself."""
    session_config = copy.deepcopy(session_config)
    if spare_few_cores():
        session_config.experimental.disable_thread_spinning = True
    gpus = tf.config.get_visible_devices("GPU")
    if gpus and not session_config.gpu_options.visible_device_list:
        numbers = (gpu.name.rpartition(":")[2] for gpu in gpus)
        session_config.gpu_options.visible_device_list = ",".join(numbers)
    return session_config


def _input(plan: Plan, cleanup: contextlib.ExitStack) -> ModelInput:
    has_own_input, size = plan.distribution.has_own_inputs, plan.collective.size
    is_auto = plan.config.auto_wrap and not has_own_input
    call = InputCall(
        is_sharded=not is_auto,
        is_repeated=plan.max_steps is not None,
        input_context=plan.distribution.input_context(plan.collective.rank),
    )
    source = ModelInput(
        plan.estimator, plan.input_fn, tf.estimator.ModeKeys.TRAIN, plan.setup, call
    )
    cleanup.callback(source.caches.close)
    if plan.config.epochs and not source.may_end:
        raise UsageError(
            "`epochs` counts passes over a Dataset that ends, but the TrainSpec's input_fn "
            f"returns {'no Dataset' if source.dataset is None else 'one that repeats for ever'}. "
            "Return one pass, with no repeat(), or set `steps` instead."
        )
    if size > 1 and is_auto and False in source.wrap_calls:
        raise UsageError(
            "With auto_wrap, every worker reads the whole batch and takes a slice, but the "
            "input_fn shards the data itself (shard_dataset=False). Choose one of the two."
        )
    is_wrapped = source.wrap_calls or plan.setup.calls.has_wrapped_dataset
    if size > 1 and not (is_auto or has_own_input or is_wrapped):
        raise UsageError(
            f"With workers={size}, each would train on the same records. In the TrainSpec's "
            "input_fn, call context.wrap_dataset(dataset) after shuffle and repeat and before "
            "batch; pass shard_dataset=False if you shard it yourself. Or set auto_wrap."
        )
    return source


def _texts_in(values: object) -> list[str]:
    if isinstance(values, dict | list):
        items = values.values() if isinstance(values, dict) else values
        return [text for item in items for text in _texts_in(item)]
    return [values] if isinstance(values, str) else []


def _record(plan: Plan, model: ModelGraph, source: ModelInput) -> None:
    plan.recorder.check_variables(train_graph.variable_signature() | model.tables.signature())
    plan.recorder.check_layouts(model.layouts)
    plan.recorder.inputs(lambda: {*_texts_in(plan.config.data), *source.file_texts()})


def _with_control_hook(
    plan: Plan,
    plan_model: PlanModel,
    model: ModelGraph,
    source: ModelInput,
    cleanup: contextlib.ExitStack,
) -> EstimatorSpec:
    """Returns the EstimatorSpec to run."""
    spec = model.spec
    _record(plan, model, source)
    given = [*plan.hooks, *spec.training_hooks]
    if plan.distribution.cluster_config:  # The tasks start together, so none waits for a step.
        given = [hook for hook in given if not stock_hooks.awaited_step(hook)]
    all_given = [*spec.training_chief_hooks, *given]
    hook_list.refuse_waits_for_a_cluster(all_given, spec.loss.graph, plan.state.step)
    has_own_hooks = not all(map(stock_hooks.is_stock, all_given))
    gradient_checks.check(model, has_own_hooks=has_own_hooks)
    global_input.check_readers(plan, model)
    policy.warn_if_idle(ancestry.ancestors([spec.loss], control=False))
    planned = plan_model(plan, model, spec.training_chief_hooks, given)
    distribution.announce(plan.distribution, plan.collective)
    add_ops = functools.partial(LoopOps, planned, model, source)
    control = ControlHook(lambda: TrainingSession(planned, add_ops, cleanup))
    return spec._replace(
        training_chief_hooks=[control.opening_hook, *planned.first_hooks, *planned.chief_hooks],
        training_hooks=[*planned.hooks, control],
    )
