"""One task of a cluster, as a user would write it: `task_script.py FOLDER PART...`.

Each part trains a model in a folder of its name. A name that ends in `-killed` kills the chief at
its fourth step, once. With `--job_name=TYPE --task_index=N --cluster=JSON` at the end, it sets
TF_CONFIG itself.
"""

import json
import os
import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import distributed_models as models
import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
# By task: its batch size. With 46 rows, the inputs end after different numbers of steps.
SIZES, ROWS = (4, 3, 5), 46


def place():
    layout = json.loads(os.environ["TF_CONFIG"])
    chiefs = len(layout["cluster"].get("chief", ()))
    rank = layout["task"]["index"] + (chiefs if layout["task"]["type"] == "worker" else 0)
    return chiefs + len(layout["cluster"]["worker"]), rank


def shard(tasks, rank):
    return models.batches(tasks, rank, size=SIZES[rank], rows=ROWS)


class Kills(v1.train.SessionRunHook):
    def __init__(self, folder):
        self._mark, self.steps = f"{folder}.has_killed", 0
        self._is_armed = folder.endswith("-killed") and place()[1] == 0

    def before_run(self, _):
        self.steps += 1
        # The chief's own file functions would take the mark back in a replay.
        if self._is_armed and self.steps == 4 and not os.system(f"mkdir {self._mark} 2>/dev/null"):
            os.kill(os.getpid(), signal.SIGKILL)


class KnowsItsTask(v1.train.SessionRunHook):
    def __init__(self, model):
        self._model = model

    def begin(self):
        config = self._model.config
        assert (config.num_worker_replicas, config.is_chief) == (place()[0], place()[1] == 0)

    def after_run(self, *_):
        self.begin()


def servers(folder):
    """Shards by the RunConfig, and leaves the evaluation to the evaluator."""
    model = models.estimator(folder, save_checkpoints_steps=4, keep_checkpoint_max=0)

    def rows(config):
        with tf.device("/job:worker/task:0"):
            return shard(config.num_worker_replicas, config.global_id_in_cluster)

    total = sum(-(-len(range(r, ROWS, place()[0])) // SIZES[r]) for r in range(place()[0]))
    tf.estimator.train_and_evaluate(
        model,
        tf.estimator.TrainSpec(rows, total, [Kills(folder), KnowsItsTask(model)]),
        tf.estimator.EvalSpec(models.batches, start_delay_secs=0, throttle_secs=1),
    )


def own_shards(folder):
    """Has no ps and no strategy, so only its batches show that its inputs differ."""
    model = models.estimator(folder, save_checkpoints_steps=4)
    model.train(lambda: shard(*place()), hooks=[Kills(folder)])
    if model.config.is_chief:
        model.evaluate(models.batches)
    model.train(lambda: shard(*place()))


def all_its_own(folder):
    """Each task has its own seeds, limit and cadence, and places its ops."""
    rank = place()[1]
    np.random.seed(2 * rank)
    model = models.estimator(
        folder,
        params={"dropout": True},
        seed=rank,
        save_checkpoints_steps=2 + rank,
        device_fn=v1.train.replica_device_setter(1, worker_device=f"/job:worker/task:{rank}"),
    )

    def rows():
        return models.batches().skip(np.random.randint(12)).take(1).repeat()

    model.train(rows, steps=3 + 2 * rank)
    assert len(list(model.predict(models.batches))) == models.ROWS


def one_empty_shard(folder):
    models.estimator(folder).train(lambda: models.batches().take(0 if place()[1] else 2))


def one_input(folder):
    models.estimator(folder).train(models.batches, max_steps=5)


def mirrored(folder, rows=48, dropout=False):
    strategy = v1.distribute.experimental.MultiWorkerMirroredStrategy()

    def batches(input_context):
        size = input_context.get_per_replica_batch_size(4 * strategy.num_replicas_in_sync)
        shards, index = input_context.num_input_pipelines, input_context.input_pipeline_id
        return models.batches(shards, index, size=size, rows=rows)

    params = {"dropout": dropout, "gather": not dropout}
    model = models.estimator(folder, strategy, params=params, save_checkpoints_steps=2)
    tf.estimator.train_and_evaluate(
        model,
        tf.estimator.TrainSpec(batches, 6, [Kills(folder)]),
        tf.estimator.EvalSpec(models.batches),
    )


def uneven_mirrored(folder):
    mirrored(folder, rows=41, dropout=True)


def sync_replicas(folder):
    def model_fn(features, labels, mode, config):
        with tf.device("/job:ps/task:0"):
            weights = v1.get_variable("weights", initializer=np.zeros(3, "f"))
            table = v1.get_variable("table", initializer=np.zeros(7, "f"))
        guess = tf.linalg.matvec(features["x"], weights) + tf.gather(table, features["id"])
        loss = tf.reduce_sum(tf.square(guess - labels)) / 2
        inner = v1.train.GradientDescentOptimizer(0.05)
        optimizer = v1.train.SyncReplicasOptimizer(inner, config.num_worker_replicas)
        train_op = optimizer.minimize(loss, v1.train.get_global_step())
        hooks = [optimizer.make_session_run_hook(config.is_chief)]
        scaffold = v1.train.Scaffold(ready_for_local_init_op=optimizer.ready_for_local_init_op)
        return tf.estimator.EstimatorSpec(
            mode, loss=loss, train_op=train_op, training_hooks=hooks, scaffold=scaffold
        )

    model = models.estimator(folder, model=model_fn, save_checkpoints_steps=2)
    if model.config.task_type != "evaluator":
        model.train(lambda: shard(*place()), hooks=[Kills(folder)])


if __name__ == "__main__":
    flags = dict(word.split("=") for word in sys.argv if word.startswith("--"))
    if flags:
        task = {"type": flags["--job_name"], "index": int(flags["--task_index"])}
        layout = {"cluster": json.loads(flags["--cluster"]), "task": task}
        os.environ["TF_CONFIG"] = json.dumps(layout)
    for name in sys.argv[2 : len(sys.argv) - len(flags)]:
        globals()[name.removesuffix("-killed")](os.path.join(sys.argv[1], name))
