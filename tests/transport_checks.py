"""A worker without TensorFlow, which runs the checks of a transport that its launcher names."""

import concurrent.futures
import functools
import os
import signal
import sys
import time
from unittest import mock

import numpy as np
import psutil
import pytest

from estimator_harness.cluster.engines import arrays, joining
from estimator_harness.cluster.engines import transport as transports
from estimator_harness.cluster.launch import supervisor
from estimator_harness.cluster.launch.channel import LauncherChannel
from estimator_harness.errors import InconsistentState, WorkerLost
from estimator_harness.signals import StopSignal


def values_of(rank, shape, dtype=np.float32):
    return np.random.default_rng([rank, *shape]).normal(0, 9, shape).astype(dtype)


def sums(transport):
    for dtype in (np.float32, np.float64, np.int32, np.int64):
        for shape in ((), (0,), (3, 5), (50_001,)):
            terms = [values_of(rank, shape, dtype) for rank in range(transport.size)]
            total = arrays.all_reduce(transport, 1, terms[transport.rank])
            np.testing.assert_array_equal(total, functools.reduce(np.add, terms), strict=True)


def joins(transport):
    def own(rank):
        words = np.array([b"", b"a\0", b"\xff" * rank * 999][:rank], object)
        return [words, values_of(rank, (rank, 2 if rank else 0)), np.arange(rank + 1) % 2 == 0]

    joined = arrays.all_gather(transport, 1, *own(transport.rank))
    for index, array in enumerate(joined):
        assert array.tolist() == [v for r in range(transport.size) for v in own(r)[index].tolist()]
    first = arrays.broadcast(transport, 1, values_of(transport.rank, (40, 30)))
    np.testing.assert_array_equal(first, values_of(0, (40, 30)))


def messages_of_several_rounds(transport):
    def part(sender, receiver, scale):
        return values_of(sender, ((sender + 2 * receiver) % 3 * scale,), np.int64).astype(np.uint8)

    ranks, rank = range(transport.size), transport.rank
    with mock.patch.object(transports, "ROUND_BYTES", 1500 * transport.size):
        for scale in (0, 1, 1499, 1500, 1501, 4000):
            received = transport.all_to_all(1, [part(rank, peer, scale) for peer in ranks])
            assert list(map(bytes, received)) == [bytes(part(r, rank, scale)) for r in ranks]
            gathered = transport.all_gather(1, part(rank, 0, scale))
            assert list(map(bytes, gathered)) == [bytes(part(r, 0, scale)) for r in ranks]


def any_order(transport):
    """With more messages at once than an inbox holds."""

    def check(key):
        total = arrays.all_reduce(transport, key, np.full(key * 5, key + transport.rank))
        assert (total == key * transport.size + sum(range(transport.size))).all()

    keys = np.random.default_rng(transport.rank).permutation(np.arange(1, 301)).tolist()
    time.sleep(0.3 * (transport.rank == 1))
    with concurrent.futures.ThreadPoolExecutor(len(keys)) as pool:
        list(pool.map(check, keys))


def different_sizes(transport):
    for lengths in ((3, 4), (3, 9999)):
        with pytest.raises(InconsistentState, match="differ in size"):
            arrays.all_reduce(transport, 1, np.ones(lengths[transport.rank == 1]))
        transport.reconnect()


def a_worker_that_breaks_off(transport):
    """What it has finished still counts, and the others, each in another call, are let go."""
    for _ in range(3):
        assert arrays.all_reduce(transport, 1, np.ones(5000))[0] == transport.size
        if transport.rank != 1:
            with pytest.raises(WorkerLost, match="has left"):
                arrays.all_reduce(transport, 2 + transport.rank, np.ones(5000))
        transport.reconnect()


def no_listener(transport):
    family = [psutil.Process(), psutil.Process().parent()]
    found = [c for p in family for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert found == []


def a_worker_that_leaves(transport):
    if transport.rank != 1:
        for call in (lambda: arrays.all_reduce(transport, 1, np.ones(1)), transport.reconnect):
            with pytest.raises(WorkerLost, match="has left"):
                call()


def die(transport):
    if transport.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    sums(transport)


def hang(transport):
    time.sleep(3600 * (transport.rank == 1))
    sums(transport)


def main():
    channel = LauncherChannel(StopSignal())
    transport = joining.connect(channel._invitation, channel._note_arrival)
    try:
        for name in channel.payload:
            globals()[name](transport)
        assert "tensorflow" not in sys.modules
    except BaseException as error:
        channel.send(outcome=supervisor.outcome_of(error))
        os._exit(1)
    transport.leave()
    print(f"worker {transport.rank} is done")
    channel.send(outcome=supervisor.outcome_of(None))


if __name__ == "__main__":
    main()
