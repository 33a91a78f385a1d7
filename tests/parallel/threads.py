"""Workers as threads of the test's process, each with a graph and a session of its own.

They run the real data-parallel step on models that are mere functions, at a fraction of the cost
of processes. The engines that carry a real job's tensors have their own tests.
"""

import collections
import concurrent.futures
import contextlib
import itertools
import random
import threading

import numpy as np
import tensorflow as tf

from estimator_harness.cluster.collective import Collective
from estimator_harness.compat.private import keras_state
from estimator_harness.errors import WorkerLost
from estimator_harness.graphs import ancestry, random_ops
from estimator_harness.parallel.global_batch import GlobalBatch, Reading
from estimator_harness.parallel.step import ParallelStep

v1 = tf.compat.v1
WAYS = ["slices", "shards", "accumulated"]
# TensorFlow's Python side is not made for building two graphs at once.
_building = threading.Lock()


class _Board:
    def __init__(self, size):
        self.size, self.is_broken = size, False
        self.barrier = threading.Barrier(size, action=self._mend, timeout=30)
        self._posts = collections.defaultdict(dict)
        self._changed = threading.Condition()

    def meet(self, key, rank, value):
        with self._changed:
            posts = self._posts[key]
            posts[rank] = value
            if len(posts) == self.size:
                del self._posts[key]
            self._changed.notify_all()
            self._changed.wait_for(lambda: len(posts) == self.size or self.is_broken, 60)
            if len(posts) < self.size:
                raise WorkerLost(f"Nobody came to {key}.")
            return [posts[each] for each in range(self.size)]

    def abandon(self):
        with self._changed:
            self.is_broken = True
            self._changed.notify_all()

    def _mend(self):
        self.is_broken = False
        self._posts.clear()


class ThreadWorker(Collective):
    def __init__(self, board, rank):
        self._board, self.rank, self.size = board, rank, board.size
        self._numbers = itertools.count()
        self.is_building = False

    def all_gather_object(self, tag, value):
        if self.is_building:
            _building.release()
        try:
            return self._board.meet(tag, self.rank, value)
        finally:
            if self.is_building:
                _building.acquire()

    def reconnect(self):
        self._board.abandon()
        self._board.barrier.wait()

    def _op(self, kind, combine, tensors):
        name = f"harness_{kind}_{next(self._numbers)}"

        def call(*values):
            everyone = self._board.meet(name, self.rank, [np.array(each) for each in values])
            return [combine(parts) for parts in zip(*everyone, strict=True)]

        with v1.get_default_graph().name_scope(None):
            types = [each.dtype for each in tensors]
            return tf.nest.flatten(tf.numpy_function(call, tensors, types, name=name))

    def all_reduce(self, tensor):
        return self._op("allreduce", sum, [tensor])[0]

    def all_gather(self, tensors):
        return self._op("allgather", np.concatenate, tensors)


class Trained:
    """One worker's run of `model(features)`, which returns a loss and a train_op."""

    def __init__(self, model, dataset, steps, worker=None, *, own_shards=False, accumulate=1):
        with (
            _building,
            keras_state.keras_seeds_from(random.Random(1)),
            tf.Graph().as_default() as graph,
        ):
            v1.set_random_seed(1)
            source = dataset(worker) if own_shards else dataset()
            iterator = v1.data.make_initializable_iterator(source)
            features, batch, self.step = iterator.get_next(), None, None
            if worker:
                batch = GlobalBatch(
                    (features, None),
                    worker,
                    reading=Reading.SHARDS if own_shards else Reading.SAME,
                    reads_per_step=accumulate,
                    dataset=iterator.initializer.inputs[0].op,
                    per_slot_size=None,
                )
                features = batch.value[0]
            loss, train_op = model(features)
            drawn = random_ops.replaceable(ancestry.ancestors([train_op, loss]))
            random_ops.key_on_batch(dict.fromkeys(drawn, 0), tf.constant(0, tf.int64), None)
            fetches = {"loss": loss, "train": tf.group(train_op, tf.no_op())}
            if worker:
                worker.is_building = True
                self.step = ParallelStep(
                    batch,
                    worker,
                    model_ops=graph.get_operations(),
                    step=list(fetches.values()),
                    summary=None,
                    accumulate_steps=accumulate,
                    compress=False,
                    first_step=0,
                )
                worker.is_building = False
            variables = {each.op.name: each for each in v1.global_variables()}
            start = [v1.global_variables_initializer(), v1.tables_initializer()]
        config = v1.ConfigProto(use_per_session_threads=True, inter_op_parallelism_threads=8)
        with v1.Session(graph=graph, config=config) as session:
            session.run([start, iterator.initializer])
            self.losses = [
                (self.step.run(session, n, fetches)[0] if worker else session.run(fetches))["loss"]
                for n in range(steps)
            ]
            self.weights = session.run(variables)


def on_workers(size, *arguments, **options):
    """Each worker's `Trained`."""
    board = _Board(size)

    def work(rank):
        try:
            return Trained(*arguments, ThreadWorker(board, rank), **options)
        except BaseException:
            board.abandon()
            raise

    with concurrent.futures.ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(work, rank) for rank in range(size)]
    errors = [each.exception() for each in futures if each.exception()]
    if errors:
        raise min(errors, key=lambda each: "Nobody came" in str(each))
    return [each.result() for each in futures]


def assert_alike(many, one, tolerance=1e-5):
    """Relative to each variable's largest value, since an optimizer's sums grow large."""
    for worker in many:
        np.testing.assert_allclose(worker.losses, one.losses, rtol=10 * tolerance, atol=tolerance)
        assert worker.weights.keys() == one.weights.keys()
        for name, expected in one.weights.items():
            allowed = tolerance * max(1.0, np.abs(expected).max())
            np.testing.assert_allclose(worker.weights[name], expected, 0, allowed, err_msg=name)
            np.testing.assert_array_equal(worker.weights[name], many[0].weights[name])


@contextlib.contextmanager
def as_in_tensorflow_1():
    """With its control flow and its reference variables."""
    v1.disable_control_flow_v2()
    v1.disable_resource_variables()
    try:
        yield
    finally:
        v1.enable_control_flow_v2()
        v1.enable_resource_variables()


def compare(model, records, way, *, size=2, is_fixed=False, is_v1=False):
    """Trains alone and in one of the WAYS, and returns rank 0's ParallelStep."""

    def batches(rows, worker=None):
        endless = records().repeat()
        if worker:
            endless = endless.shard(worker.size, worker.rank)
        if way == "slices" and not is_fixed:  # One batch has fewer rows than there are workers.
            return records().take(13).batch(12).repeat()
        return endless.batch(rows, drop_remainder=is_fixed)

    with as_in_tensorflow_1() if is_v1 else contextlib.nullcontext():
        one = Trained(model, lambda: batches(12), 3)
        if way == "shards":
            many = on_workers(size, model, lambda x: batches(12 // size, x), 3, own_shards=True)
        elif way == "accumulated":
            many = on_workers(size - 1, model, lambda: batches(4), 3, accumulate=3)
        else:
            many = on_workers(size, model, lambda: batches(12), 3)
    assert_alike(many, one)
    return many[0].step
