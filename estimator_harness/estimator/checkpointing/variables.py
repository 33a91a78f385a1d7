"""The variables and tables that the model's own checkpoint leaves out."""

import contextlib
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.compat.patches.patching import overriding
from estimator_harness.compat.private import savers, strategies
from estimator_harness.compat.tf_types import Saver, Session
from estimator_harness.estimator.train_graph import ModelGraph
from estimator_harness.graphs import ancestry
from estimator_harness.storage.checkpoint_folder import CheckpointFolder

_Keys = tf.compat.v1.GraphKeys
# A hook can set a variable without leaving a trace in the graph. A larger one is taken for a
# frozen table, which would be saved again for each worker.
_MAX_VALUES_FOR_HOOKS = 2**20


def state_of(saveable: Any) -> set[tf.Operation]:
    """The ops that hold the state of a variable, or of another object that a Saver takes."""
    if isinstance(saveable, tf.Variable):
        return {variable.op for variable in strategies.components([saveable])}
    ops = ancestry.ancestors(spec.tensor for spec in saveable.specs)
    return {op for op in ops if any(output.dtype == tf.resource for output in op.outputs)}


def saved_state(own_objects: Iterable[Any]) -> set[tf.Operation]:
    """The ops that hold what is in a checkpoint, given what `of_this_worker` has returned."""
    saveables = tf.compat.v1.get_collection(_Keys.SAVEABLE_OBJECTS)
    objects = [*tf.compat.v1.global_variables(), *saveables, *own_objects]
    return {op for saveable in objects for op in state_of(saveable)}


def of_this_worker(model: ModelGraph, rank: int, *, has_hooks: bool) -> list[Any]:
    """What training may change, and rank 0's checkpoint doesn't hold."""
    graph = model.spec.loss.graph
    ops = set(graph.get_operations()) - ancestry.initializers() if has_hooks else model.ops
    written = ancestry.writers(ops)

    def hooks_may_set(variable: tf.Variable) -> bool:
        size = variable.shape.num_elements() or 0
        is_free = variable.op not in written and not variable.trainable
        return has_hooks and is_free and size <= _MAX_VALUES_FOR_HOOKS

    local = strategies.components(tf.compat.v1.local_variables())
    found = [v for v in local if v.op in written or hooks_may_set(v)] + model.replica_variables
    found += _only_trainable(model)
    if rank:
        by_hooks = written.keys() - ancestry.writers(model.ops).keys()
        found += [v for v in model.variables if v.op in by_hooks or hooks_may_set(v)]
        saveables = graph.get_collection(_Keys.SAVEABLE_OBJECTS)
        found += [saveable for saveable in saveables if not state_of(saveable).isdisjoint(by_hooks)]
    return list({id(saveable): saveable for saveable in found}.values())


def _only_trainable(model: ModelGraph) -> list[tf.Variable]:
    """Those that `collections=[]` has kept from every Saver, as Mesh TensorFlow's slices are."""
    saved = {variable.op for variable in model.variables}
    trainable = strategies.components(tf.compat.v1.trainable_variables())
    others = [variable for variable in trainable if variable.op not in saved]
    written = ancestry.writers(model.ops) if others else {}
    return [variable for variable in others if variable.op in written]


class WorkerVariables:
    def __init__(
        self, objects: Sequence[Any], saved: CheckpointFolder | None, workers: int
    ) -> None:
        self._saver = _saver_of(objects)
        self._restorer = None
        if saved is not None and saved.saved_workers == workers:
            # An edited model may have other local variables.
            names = _names_in(saved, "variables")
            self._restorer = _saver_of(
                [saveable for saveable in objects if _is_among(saveable, names)]
            )

    def save(self, session: Session, folder: CheckpointFolder) -> None:
        _save(self._saver, session, folder.saver_prefix("variables"))

    def restore(self, session: Session, folder: CheckpointFolder) -> None:
        if self._restorer:
            self._restorer.restore(session, folder.saver_prefix("variables"))


class OmittedVariables:
    """Those that a Saver of the model's own was not given, as optimizer slots often aren't."""

    def __init__(self, scaffold: Any) -> None:
        candidates = [scaffold.saver, *tf.compat.v1.get_collection(_Keys.SAVERS)]
        self._own_saver = next(filter(None, candidates))
        restore_op = getattr(getattr(self._own_saver, "saver_def", None), "restore_op_name", None)
        omitted = []
        if restore_op:  # Otherwise it is built later, with all variables.
            graph = tf.compat.v1.get_default_graph()
            restored = ancestry.writers(ancestry.ancestors([graph.as_graph_element(restore_op)]))
            objects = tf.compat.v1.global_variables() + graph.get_collection(_Keys.SAVEABLE_OBJECTS)
            omitted = [saveable for saveable in objects if state_of(saveable).isdisjoint(restored)]
        self._saver = _saver_of(omitted)

    def save(self, session: Session, folder: CheckpointFolder) -> None:
        if folder.rank == 0:
            _save(self._saver, session, folder.saver_prefix("omitted"))

    def restore(self, session: Session, folder: CheckpointFolder) -> None:
        """Has been done with the model's own, or Estimator would not have taken the session."""

    @contextlib.contextmanager
    def restored_with_the_model(self, folder: CheckpointFolder | None) -> Iterator[None]:
        if not (self._saver and folder and folder.has_saver_files("omitted", rank=0)):
            yield
            return
        restore_own = self._own_saver.restore

        def restore(session: Session, prefix: str) -> None:
            restore_own(session, prefix)
            self._saver.restore(session, folder.saver_prefix("omitted", rank=0))

        with overriding(self._own_saver, restore=restore):
            yield


def _saver_of(objects: Iterable[Any]) -> Saver:
    objects = list(objects)
    return tf.compat.v1.train.Saver(objects, max_to_keep=None) if objects else None


def _save(saver: Saver, session: Session, prefix: str) -> None:
    if saver:
        saver.save(session, prefix, write_meta_graph=False, write_state=False)


def _names_in(folder: CheckpointFolder, name: str) -> set[str]:
    if not folder.has_saver_files(name):
        return set()
    return {saved_name for saved_name, _ in tf.train.list_variables(folder.saver_prefix(name))}


def _is_among(saveable: Any, names: Container[str]) -> bool:
    if isinstance(saveable, tf.Variable):
        return savers.saved_name(saveable) in names
    return all(spec.name in names for spec in saveable.specs)
