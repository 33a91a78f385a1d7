"""Eight workers, each on a host of its own: `make test-clusters TESTS='-k eight -s'`."""

import shutil

import nodes as hosts
import pytest
from support import largest_difference, missing_tool, run_process, sets

import estimator_harness as eh
from estimator_harness.storage.directory import RunDirectory

pytestmark = pytest.mark.real_cluster

MODEL = """
import numpy as np
import tensorflow as tf

import estimator_harness as eh

v1 = tf.compat.v1
X = np.random.default_rng(0).normal(size=(256, 128)).astype("float32")


class Trial(eh.EstimatorTrial):
    def model_fn(self, features, labels, mode):
        hidden = tf.tanh(features @ v1.get_variable("w", [128, 512]))
        loss = tf.reduce_mean((tf.reduce_mean(hidden, 1) - labels) ** 2)
        optimizer = self.context.wrap_optimizer(v1.train.MomentumOptimizer(0.5, 0.9))
        train_op = optimizer.minimize(loss, v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    def batches(self):
        records = tf.data.Dataset.from_tensor_slices((X, X[:, 0] / 4))
        return self.context.wrap_dataset(records).batch(self.context.get_per_slot_batch_size())

    def build_estimator(self):
        return tf.estimator.Estimator(self.model_fn)

    def build_train_spec(self):
        return tf.estimator.TrainSpec(self.batches)

    def build_validation_spec(self):
        return tf.estimator.EvalSpec(self.batches)
"""
GRADIENT_BYTES = 128 * 512 * 4
STEPS = 100
CONFIG = {
    "hyperparameters": {"global_batch_size": 32},
    "max_steps": STEPS,
    "checkpoint_every": STEPS // 2,
    "threads": 1,
}


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    if run_process("sh", "-c", "PATH=$PATH:/usr/sbin; which sshd ip").returncode:
        missing_tool("It needs: apt install iproute2 openssh-server")
    with hosts.connected(tmp_path_factory.mktemp("nodes"), 8) as all_nodes:
        (all_nodes[0].folder / "model.py").write_text(MODEL)
        hosts.start_sshd(all_nodes)
        yield all_nodes


def train(nodes, engine, run_dir):
    """Returns the most that a worker has sent, in gradients a step."""
    config = {**CONFIG, "engine": engine, "hosts": ",".join(node.name for node in nodes)}
    before = [node.bytes_sent() for node in nodes]
    command = "estimator-harness", "train", "model.py", f"--run_dir={run_dir}", *sets(config)
    done = nodes[0].run(*command)
    assert done.returncode == 0, done.stderr
    sent = [node.bytes_sent() - start for node, start in zip(nodes, before, strict=True)]
    return max(sent) / STEPS / GRADIENT_BYTES


@pytest.mark.mpi
@pytest.mark.horovod
def test_eight_workers_equal_one_resume_exactly_and_send_a_bounded_amount(engine, nodes, tmp_path):
    sent = {count: train(nodes[:count], engine, tmp_path / str(count)) for count in (4, 8)}
    print(f"{engine}: the most that a worker sends, in gradients a step, by workers: {sent}")
    # An all-reduce sends 2(n - 1)/n of them. Sending to every other worker would take n - 1.
    assert all(2 * (count - 1) / count < sent[count] < 2.2 for count in sent)

    eight = eh.load_run(tmp_path / "8")
    one = eh.train(nodes[0].folder / "model.py", CONFIG, run_dir=tmp_path / "1")
    assert largest_difference(eight, one) < 1e-5

    stopped = shutil.copytree(tmp_path / "8", tmp_path / "stopped")
    shutil.rmtree(RunDirectory(stopped).checkpoints.folder(STEPS))
    train(nodes, engine, stopped)
    assert RunDirectory(stopped).read_record().restarts == [STEPS // 2]
    assert largest_difference(eh.load_run(stopped), eight) == 0
