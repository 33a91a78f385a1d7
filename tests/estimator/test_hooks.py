"""Hooks are called as Estimator calls them, and stock ones resume where they were."""

import numpy as np
import pytest
import tensorflow as tf
from models import TRAIN, X, batches, logits_of, model_fn, records, spec_of, trial_of, v1
from resuming import assert_resumes_exactly, interrupted_at
from support import event_steps, largest_difference, weights

import estimator_harness as eh

Hook = v1.train.SessionRunHook
early = tf.estimator.experimental


class Log(Hook):
    def __init__(self, name, calls):
        self.note = lambda *what: calls.append((name, *what))

    def begin(self):
        self.note("begin")

    def after_create_session(self, session, coord):
        self.note("session")

    def before_run(self, run_context):
        self.note("before")
        return v1.train.SessionRunArgs(run_context.original_args.fetches[-1:])

    def after_run(self, run_context, run_values):
        self.note("after", run_values.results)

    def end(self, session):
        self.note("end")


@pytest.mark.parametrize("max_steps", [3, None])
def test_training_hooks_get_stocks_calls_in_stocks_order(max_steps, tmp_path):
    def parts(calls):
        def model(features, labels, mode):
            if mode != TRAIN:
                return model_fn(features, labels, mode)
            return model_fn(features, labels, mode)._replace(
                training_hooks=[Log("model", calls)], training_chief_hooks=[Log("chief", calls)]
            )

        return model, lambda: records(64).batch(16), [Log("spec", calls)]

    expected, calls = [], []
    model, data, hooks = parts(expected)
    config = tf.estimator.RunConfig(str(tmp_path / "stock"), tf_random_seed=0)
    tf.estimator.Estimator(model, config=config).train(data, hooks, max_steps=max_steps)
    model, data, hooks = parts(calls)
    eh.train(trial_of(model, data, hooks=hooks), {"max_steps": max_steps}, run_dir=tmp_path / "run")
    assert calls == expected


def test_what_a_hook_does_at_the_end_of_the_input_is_not_saved(run_dir):
    class Wipe(Hook):
        def end(self, session):
            v1.trainable_variables("out")[0].load(np.zeros([8, 1]), session)

    assert weights(eh.train(trial_of(hooks=[Wipe()]), run_dir=run_dir))["out"].all()


def test_metrics_are_read_after_a_validation_hooks_end(run_dir):
    class Double(Hook):
        def begin(self):
            (count,) = [each for each in v1.local_variables() if each.dtype.base_dtype == tf.int32]
            self.op = count.assign(2 * count)

        def end(self, session):
            session.run(self.op)

    class Trial(trial_of()):
        def build_validation_spec(self):
            return tf.estimator.EvalSpec(batches, hooks=[Double()])

    assert eh.train(Trial, {"max_steps": 1}, run_dir=run_dir).metrics["count"] == 2 * len(X)


def test_a_model_sees_its_own_run_config_and_may_save_for_itself(tmp_path):
    seen = set()

    def model(features, labels, mode, config):
        seen.add((config.save_checkpoints_steps, config.save_summary_steps))
        scaffold = v1.train.Scaffold()
        saver = tf.estimator.CheckpointSaverHook(
            config.model_dir, save_steps=config.save_checkpoints_steps, scaffold=scaffold
        )
        fields = {"scaffold": scaffold, "training_chief_hooks": [saver]} if mode == TRAIN else {}
        return spec_of(logits_of(features), labels, mode, **fields)

    config = tf.estimator.RunConfig(save_checkpoints_steps=4, save_summary_steps=7)
    run = assert_resumes_exactly(
        tmp_path,
        [5],
        {"max_steps": 10, "validate_every": 3},
        validation_input=lambda: batches().shuffle(2),  # Which is built anew in mid-run.
        estimator=lambda: tf.estimator.Estimator(model, config=config),
    )
    assert seen == {(4, 7)}
    assert tf.train.latest_checkpoint(run.run_dir) == run.checkpoint
    assert weights(f"{run.run_dir}/model.ckpt-8")["global_step"] == 8


def test_a_hook_always_fetches_the_step_from_before_its_batch(run_dir):
    seen = []

    class Fetching(tf.compat.v1.train.SessionRunHook):
        def before_run(self, context):
            return tf.compat.v1.train.SessionRunArgs(tf.compat.v1.train.get_global_step())

        def after_run(self, context, values):
            seen.append(values.results)

    def counting_first(features, labels, mode):
        spec = model_fn(features, labels, mode)
        count = tf.compat.v1.train.get_global_step().assign_add(1)
        return spec._replace(train_op=count) if mode == "train" else spec

    eh.train(trial_of(counting_first, hooks=[Fetching()]), {"max_steps": 300}, run_dir=run_dir)
    assert seen == list(range(300))


@pytest.mark.parametrize(
    ("timer", "last_step"), [({}, 11), ({"run_every_secs": None, "run_every_steps": 7}, 15)]
)
def test_early_stopping_stops_at_one_step_however_the_run_went(timer, last_step, tmp_path):
    def trial():
        estimator = tf.estimator.Estimator(model_fn)
        hook = early.stop_if_higher_hook(estimator, "accuracy", 0.1, **timer)
        return trial_of(estimator=lambda: estimator, hooks=[hook])

    config = {"max_steps": 90, "validate_every": 10}
    assert eh.train(trial(), config, run_dir=tmp_path / "straight").step == last_step
    for limit in (4, 10):  # The first has a validation that the straight run has not.
        eh.train(trial(), {**config, "max_steps": limit}, run_dir=tmp_path / "run")
    run = eh.train(trial(), config, run_dir=tmp_path / "run")
    assert (run.step, run.exact_resume) == (last_step, True)


def test_hooks_that_go_by_the_clock_or_feed_are_reported(run_dir):
    class Timed(Hook):
        def begin(self):
            self.timer = v1.train.SecondOrStepTimer(every_secs=9)
            self.op = v1.trainable_variables("out")[0].assign(tf.ones([8, 1]))

        def before_run(self, run_context):
            run_context.session.run(self.op)
            return v1.train.SessionRunArgs(None, {"scale:0": 2.0})

    def model(features, labels, mode):
        scale = v1.placeholder_with_default(1.0, [], "scale")
        return spec_of(logits_of(features) * scale, labels, mode)

    estimator = tf.estimator.Estimator(model)
    hooks = [early.make_early_stopping_hook(estimator, lambda: False), Timed()]
    trial = trial_of(estimator=lambda: estimator, hooks=hooks)
    causes = eh.train(trial, {"max_steps": 2}, run_dir=run_dir).inexact_resume_causes
    expected = ("asks by the clock", "Timed changes the run by the clock", "Timed feeds the model")
    assert all(part in cause for part, cause in zip(expected, causes, strict=True))


def test_timers_and_counters_keep_their_phase(run_dir):
    logged, fired = [], []

    class Periodic(Hook):
        def begin(self):
            self.timer, self.calls = v1.train.SecondOrStepTimer(every_steps=5), 0

        def after_run(self, run_context, run_values):
            self.calls += 1
            if self.timer.should_trigger_for_step(self.calls):
                self.timer.update_last_triggered_step(self.calls)
                fired.append(self.calls)

    def hooks():
        def note(values):
            logged.append(len(fired))
            return ""

        return [Periodic(), v1.train.LoggingTensorHook(["global_step"], 5, formatter=note)]

    interrupted_at(7, run_dir, {"max_steps": 12}, hooks())
    eh.train(trial_of(hooks=hooks()), {"max_steps": 12}, run_dir=run_dir)
    assert (fired, logged) == ([1, 6, 11], [1, 2, 3])


def test_k_means_stops_where_stock_does_after_a_resume(tmp_path):
    def make(config=None):
        return v1.estimator.experimental.KMeans(
            3, initial_clusters=X[:3], use_mini_batch=False, relative_tolerance=1e-3, config=config
        )

    def data():
        return tf.data.Dataset.from_tensors(X).repeat()

    stock = make(tf.estimator.RunConfig(str(tmp_path / "stock"))).train(data, max_steps=99)
    last_step = stock.get_variable_value("global_step")
    trial = trial_of(None, data, data, estimator=make, steps=1)
    eh.train(trial, {"max_steps": int(last_step) - 1}, run_dir=tmp_path / "run")
    run = eh.train(trial, {"max_steps": 99}, run_dir=tmp_path / "run")
    assert run.step == last_step > 2
    assert largest_difference(run, stock.latest_checkpoint()) == 0


def test_a_hook_that_loads_weights_at_each_start_does_not_undo_the_training(tmp_path):
    class Load(Hook):
        def after_create_session(self, session, coord):
            labels = session.run("IteratorGetNext:2")
            v1.trainable_variables("out")[0].load(labels[:8, None], session)

    def model(features, labels, mode):
        return model_fn(features, labels, mode)._replace(training_hooks=[Load()])

    config = {"max_steps": 12, "input_resume": "replay"}
    assert_resumes_exactly(tmp_path, [5], config, model_fn=model)


def test_an_update_that_a_hook_adds_resumes_with_its_own_noisy_input(tmp_path, capsys):
    def model(features, labels, mode):
        spec = model_fn(features, labels, mode)
        total = v1.get_variable("total", initializer=0.0, trainable=False)
        noisy = tf.data.Dataset.range(99).map(lambda index: tf.random.normal([]) + float(index))
        update = total.assign_add(v1.data.make_one_shot_iterator(noisy).get_next())

        class Add(Hook):
            def before_run(self, run_context):
                return v1.train.SessionRunArgs(update)

        return spec._replace(training_hooks=[Add()])

    assert_resumes_exactly(tmp_path, [5], {"max_steps": 9}, model_fn=model)
    assert "restored again" not in capsys.readouterr().err


def test_a_hook_that_trains_on_fed_values_is_reported(run_dir):
    def model(features, labels, mode):
        spec, noise = model_fn(features, labels, mode), v1.placeholder(tf.float32, [])
        update = v1.train.GradientDescentOptimizer(0.1).minimize(noise * spec.loss)

        class Critic(Hook):
            def before_run(self, run_context):
                run_context.session.run(update, {noise: np.random.random()})

        return spec._replace(training_hooks=[Critic()])

    run = eh.train(trial_of(model), {"max_steps": 1}, run_dir=run_dir)
    assert "Critic feeds the model" in run.inexact_resume_causes[0]


def test_a_queue_is_still_open_at_a_hooks_end(run_dir):
    def train_input():
        features, labels = v1.data.make_one_shot_iterator(records().repeat()).get_next()
        *features, labels = v1.train.batch([features["x"], features["id"], labels], 16, capacity=16)
        return dict(zip(("x", "id"), features, strict=True)), labels

    class Read(Hook):
        def end(self, session):
            self.sizes = [len(session.run("batch:2")) for _ in range(3)]

    eh.train(
        trial_of(model_fn, train_input, hooks=[hook := Read()]), {"max_steps": 2}, run_dir=run_dir
    )
    assert hook.sizes == [16] * 3


def test_state_that_nothing_saves_is_reported(run_dir):
    def model(features, labels, mode):
        seen = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0, "seen", False)
        counts = seen.lookup(features["id"])
        with tf.control_dependencies([seen.insert(features["id"], counts + 1)]):
            counts = tf.identity(counts)
        return spec_of(logits_of(features) + counts, labels, mode)

    run = eh.train(trial_of(model), {"max_steps": 1}, run_dir=run_dir)
    assert "changes and uses 'seen'" in run.inexact_resume_causes[0]


def test_tensorboard_gets_the_graph_once_and_the_rate(run_dir):
    def model(features, labels, mode):
        tf.summary.scalar("needs_tensorboard", 1.0)
        return model_fn(features, labels, mode)

    for limit in (200, 300):
        eh.train(trial_of(model), {"max_steps": limit}, run_dir=run_dir)
    events = [e for path in run_dir.glob("events.*") for e in v1.train.summary_iterator(str(path))]
    (graph,) = [v1.GraphDef.FromString(each.graph_def) for each in events if each.graph_def]
    assert "hidden" in {node.name for node in graph.node}
    assert event_steps(run_dir, "global_step/sec") == [100, 200, 300]
