"""The tables of one graph. What stands behind a lookup depends on what the graph is for."""

import functools
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import tensorflow as tf

from estimator_harness.cluster.collective import Collective, OneWorker
from estimator_harness.compat.private import graph_edits
from estimator_harness.compat.private.errors import OWN_CHECK
from estimator_harness.compat.tf_types import EstimatorSpec, Session
from estimator_harness.embedding import initial
from estimator_harness.embedding.access import ShardAccess
from estimator_harness.embedding.exchange import Exchange
from estimator_harness.embedding.spec import TableSpec
from estimator_harness.embedding.table import DynamicShard, Shard
from estimator_harness.errors import UsageError
from estimator_harness.gradients import shards
from estimator_harness.graphs import ancestry
from estimator_harness.graphs.copying import copy_on
from estimator_harness.logs import logger
from estimator_harness.parallel import table_lookups
from estimator_harness.storage import table_files
from estimator_harness.storage.checkpoint_folder import CheckpointFolder

_ATTRIBUTE = "harness_tables"


def in_graph() -> "Tables | None":
    return getattr(tf.compat.v1.get_default_graph(), _ATTRIBUTE, None)


class Tables:
    """Attaches itself to the current graph. This base serves a graph outside any run."""

    inserts = False

    def __init__(self, collective: Collective | None = None) -> None:
        self.collective = collective or OneWorker()
        self.specs: dict[str, TableSpec] = {}
        self.shards: dict[str, Shard] = {}
        self._exchange = Exchange(self.collective)
        self._keys: list[tf.Tensor] = []
        setattr(tf.compat.v1.get_default_graph(), _ATTRIBUTE, self)

    def declare(self, spec: TableSpec) -> Shard | None:
        if self.specs.setdefault(spec.name, spec) != spec:
            raise spec.error("is defined twice, in two ways. Give each table a name of its own")
        if spec.name not in self.shards and (shard := self._make_shard(spec)):
            self.shards[spec.name] = shard
        return self.shards.get(spec.name)

    def _make_shard(self, spec: TableSpec) -> Shard | None:
        if spec.is_dynamic or spec.initial_rows is not None:
            raise spec.error("needs a run to keep its rows. Use it in a trial")
        return Shard(spec, 1, first=initial.initializer_of(spec))

    def lookup(self, spec: TableSpec, keys: tf.Tensor) -> tf.Tensor:
        """Returns the vectors of a flat tensor of int64 or string keys."""
        self.declare(spec)
        # This gives the keys an op of their own, at which the graph can be cut.
        keys = tf.compat.v1.placeholder_with_default(keys, [None])
        self._keys.append(keys)
        if not spec.is_dynamic:
            keys = _checked(spec, keys)
        if self.collective.size == 1:
            return self._gather(spec, keys)
        return self._from_owners(spec, keys)

    def _from_owners(self, spec: TableSpec, keys: tf.Tensor) -> tf.Tensor:
        return self._exchange.lookup(spec.name, keys, lambda own: self._gather(spec, own))

    def _gather(self, spec: TableSpec, keys: tf.Tensor) -> tf.Tensor:
        return self.shards[spec.name].gather(keys, insert=self.inserts)

    def _refuse_own_saver(self, spec: EstimatorSpec) -> None:
        if spec.scaffold.saver or tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.SAVERS):
            raise UsageError(
                "A model with sharded tables can't have a Saver of its own. Leave it out."
            )


def _checked(spec: TableSpec, ids: tf.Tensor) -> tf.Tensor:
    # As unsigned, a negative id is the largest of all.
    worst = tf.reduce_max(tf.bitcast(ids, tf.uint64))
    message = f"The table '{spec.name}' takes ids from 0 to {spec.rows - 1}, but got"
    check = tf.raw_ops.Assert(
        condition=worst < int(spec.rows),
        data=[tf.constant(message), tf.bitcast(worst, tf.int64)],
        name=OWN_CHECK,
    )
    with tf.control_dependencies([check]):
        return tf.identity(ids)


class TrainingTables(Tables):
    """Holds this worker's shards, and is their part of each checkpoint."""

    inserts = True

    def __init__(self, collective: Collective, seed: int) -> None:
        super().__init__(collective)
        self._seed = seed
        self.access: dict[str, ShardAccess] = {}
        self.session: Session = None
        # For a table whose vocabulary is not that of the warm start: each row's earlier row, or -1.
        self.row_maps: dict[str, table_files.Array] = {}

    def _make_shard(self, spec: TableSpec) -> Shard:
        workers = self.collective.size
        return DynamicShard(spec, workers, self._seed) if spec.is_dynamic else Shard(spec, workers)

    def _from_owners(self, spec: TableSpec, keys: tf.Tensor) -> tf.Tensor:
        look_up = functools.partial(super()._from_owners, spec)
        return table_lookups.marked(keys, look_up, self.collective.size)

    def finish(self, spec: EstimatorSpec) -> None:
        """Hides the shards from Estimator's own initialising and saving."""
        if not self.shards:
            return
        self._refuse_own_saver(spec)
        roots = [ancestry.op_of(spec.train_op), spec.loss.op]
        written = ancestry.writers(ancestry.ancestors(roots))
        for name, shard in self.shards.items():
            if shard.key_dtype is None:
                raise shard.spec.error("is never looked up in training")
            if shard.spec.trainable and shard.variable.op not in written:
                logger.warning("No optimizer trains the table '%s'.", name)
            shard.find_slots()
            self.access[name] = ShardAccess(shard, self.collective.rank)
        ours = {id(column) for access in self.access.values() for column in access.columns.values()}
        ours |= {
            id(shard.index_saveable)
            for shard in self.shards.values()
            if isinstance(shard, DynamicShard)
        }
        for key in (
            tf.compat.v1.GraphKeys.GLOBAL_VARIABLES,
            tf.compat.v1.GraphKeys.SAVEABLE_OBJECTS,
        ):
            collection = tf.compat.v1.get_collection_ref(key)
            collection[:] = [item for item in collection if id(item) not in ours]
        ops = ancestry.ancestors(roots)
        for name, gradient_ops in self._exchange.gradient_ops.items():
            shards.check_unclipped(name, gradient_ops, ops)
        self._exchange.connect(ops)

    @property
    def state(self) -> set[tf.Operation]:
        """The ops that hold the shards."""
        indexes = [shard.index for shard in self.shards.values() if isinstance(shard, DynamicShard)]
        columns = [column for access in self.access.values() for column in access.columns.values()]
        return {column.op for column in columns} | {index.resource_handle.op for index in indexes}

    def signature(self) -> dict[str, str]:
        return {
            variable.op.name: self.specs[name].signature
            for name, access in self.access.items()
            for variable in access.columns.values()
        }

    def start(self, session: Session, warm_prefix: str | None) -> None:
        """Fills the tables of a new run."""
        self.session = session
        for name, access in self.access.items():
            access.start(session, self._seed)
            if warm_prefix:
                verb = "loaded" if self._warm_start(name, warm_prefix) else "did not load"
                logger.info("Warm start %s the table %s.", verb, name)

    def _warm_start(self, name: str, prefix: str) -> bool:
        access = self.access[name]
        spec = self.specs[name]
        checkpoint = Path(prefix).parent
        folder = table_files.table_folder(checkpoint, name)
        if name in table_files.table_names(checkpoint):
            saved = table_files.SavedTable(folder)
            if name in self.row_maps and saved.header.dimension == spec.dimension:
                access.load_rows(self.session, saved, self.row_maps[name])
                return True
            if access.fits(saved):
                access.load(self.session, saved)
                return True
        # An ordinary variable of that name, as in the model before its table was sharded.
        shape = [spec.rows, spec.dimension]
        if not spec.is_dynamic and (name, shape) in tf.train.list_variables(prefix):
            access.put_vectors(
                self.session, np.arange(spec.rows), tf.train.load_variable(prefix, name)
            )
            return True
        return False

    def save(self, session: Session, folder: CheckpointFolder) -> None:
        for access in self.access.values():
            access.save(session, folder.root)

    def restore(self, session: Session, folder: CheckpointFolder) -> None:
        self.session = session
        for access in self.access.values():
            access.restore(session, folder.root)


class BorrowedTables(Tables):
    """For validation during a run: reads the training session's shards, and so holds no copy."""

    def __init__(self, owner: TrainingTables) -> None:
        super().__init__(owner.collective)
        self._owner = owner
        self._idle_fetches: list[tf.Tensor] = []

    def _make_shard(self, spec: TableSpec) -> None:
        if self._owner.specs.get(spec.name) != spec:
            raise spec.error("is in the validation graph, but not in the training graph")

    def _gather(self, spec: TableSpec, keys: tf.Tensor) -> tf.Tensor:
        owner = self._owner
        peek = owner.access[spec.name].peek
        # The step is an input. Otherwise TensorFlow would look constant ids up only once.
        inputs = [keys, tf.compat.v1.train.get_global_step()]
        vectors = tf.numpy_function(
            lambda own, _: peek(owner.session, own), inputs, tf.float32, stateful=False
        )
        return tf.ensure_shape(vectors, [None, spec.dimension])

    def finish(self, update: tf.Operation, batch: Iterable[tf.Tensor]) -> tf.Operation:
        """Returns the op to run for each batch in place of `update`."""
        if self.collective.size == 1 or not self._keys:
            return update
        arrivals = self._exchange.connect(ancestry.ancestors([update]))
        has_batch = tf.constant([1])
        # A worker whose input has ended must find that out before it joins any round.
        for waiting in (has_batch, *self._keys):
            for tensor in batch:
                graph_edits.add_control_input(waiting.op, tensor.op)
        readers = self.collective.all_reduce(has_batch)
        nothing = {keys.op: tf.constant([], keys.dtype) for keys in self._keys}
        self._idle_fetches = copy_on(
            [readers, *arrivals], {**nothing, has_batch.op: tf.constant([0])}
        )
        # The assertion uses the sum's value, without which TensorFlow would leave the sum out.
        return tf.group(update, tf.raw_ops.Assert(condition=readers[0] > 0, data=[readers]))

    def serve_others(self, session: Session) -> None:
        """After this worker's last batch: answers the lookups of those that have more."""
        while self._idle_fetches and session.run(self._idle_fetches)[0].any():
            pass


class LoadedTables(Tables):
    """Whole tables as ordinary variables, for an export or a stock evaluate or predict."""

    def _make_shard(self, spec: TableSpec) -> Shard:
        if spec.is_dynamic:
            return DynamicShard(spec, 1, 0, shape=tf.TensorShape([None, spec.dimension]))
        return Shard(spec, 1)

    def finish(self, spec: EstimatorSpec) -> EstimatorSpec:
        """Returns the EstimatorSpec with a Saver that finds the shards beside a checkpoint."""
        if not self.shards:
            return spec
        if spec.mode == tf.estimator.ModeKeys.TRAIN:
            raise UsageError("Only a run can train sharded tables. Continue it with eh.train.")
        self._refuse_own_saver(spec)
        used = [shard for shard in self.shards.values() if shard.key_dtype is not None]
        scaffold = tf.compat.v1.train.Scaffold(
            saver=_TableSaver(used), copy_from_scaffold=spec.scaffold
        )
        return spec._replace(scaffold=scaffold)


class _TableSaver(tf.compat.v1.train.Saver):
    """Restores the shards from their own files, but saves as any Saver does, as an export needs."""

    def __init__(self, tables: list[Shard]) -> None:
        super().__init__(sharded=True)
        self._access = [ShardAccess(shard, 0) for shard in tables]
        ours = {id(table.variable) for table in tables}
        ours |= {id(table.index_saveable) for table in tables if isinstance(table, DynamicShard)}
        saveables = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.SAVEABLE_OBJECTS)
        rest = [
            item for item in tf.compat.v1.global_variables() + saveables if id(item) not in ours
        ]
        self._of_rest = tf.compat.v1.train.Saver(rest)

    def restore(self, sess: Session, save_path: str) -> None:
        self._of_rest.restore(sess, save_path)
        for access in self._access:
            access.restore(sess, Path(save_path).parent)
