"""`Experiment` and `learn_runner.run`, which came before `train_and_evaluate`."""

import inspect
import os
import time
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from estimator_harness.compat.tf1.contrib.learn.exports import ExportStrategy
from estimator_harness.compat.tf1.contrib.learn.run_config import replace_monitors_with_hooks
from estimator_harness.compat.tf_types import Estimator, Hook, RunConfig, Session
from estimator_harness.errors import UsageError

v1 = tf.compat.v1
Metrics = dict[str, Any]


class Experiment:
    """Trains, evaluates and exports an Estimator of `tf.estimator`.

    `delay_workers_by_global_step` and `check_interval_secs` have nothing to do, since tasks start
    together, and a listener tells of each checkpoint.
    """

    def __init__(
        self,
        estimator: Estimator,
        train_input_fn: Any,
        eval_input_fn: Any,
        eval_metrics: Any = None,
        train_steps: int | None = None,
        eval_steps: int | None = 100,
        train_monitors: Any = None,
        eval_hooks: Iterable[Hook] | None = None,
        local_eval_frequency: int | None = None,
        eval_delay_secs: float = 120,
        continuous_eval_throttle_secs: float = 60,
        min_eval_frequency: int | None = None,
        delay_workers_by_global_step: bool = False,
        export_strategies: Any = None,
        train_steps_per_iteration: int | None = None,
        checkpoint_and_export: bool = False,
        saving_listeners: Any = None,
        check_interval_secs: float = 5,
    ) -> None:
        if not isinstance(estimator, v1.estimator.Estimator):
            raise ValueError(
                f"An Experiment needs a tf.estimator.Estimator, and not {estimator!r}."
            )
        if eval_metrics is not None:
            raise ValueError(
                "eval_metrics can't be used with a tf.estimator.Estimator: use add_metrics."
            )
        if estimator.config.cluster_spec and estimator.config.master:
            raise UsageError(
                "tf.contrib.learn.Experiment starts no servers for the cluster in TF_CONFIG. Run "
                "the script with --managed, which needs none."
            )
        self.estimator, self.eval_metrics = estimator, None
        self.train_steps, self.eval_steps = train_steps, eval_steps
        self._train_input_fn, self._eval_input_fn = train_input_fn, eval_input_fn
        self._train_hooks = replace_monitors_with_hooks(train_monitors, estimator)
        self._eval_hooks, self._listeners = list(eval_hooks or ()), list(saving_listeners or ())
        self._local_eval_frequency = local_eval_frequency
        self._min_eval_frequency = 1 if min_eval_frequency is None else min_eval_frequency
        self._eval_delay_secs, self._throttle_secs = eval_delay_secs, continuous_eval_throttle_secs
        self._steps_per_iteration = train_steps_per_iteration
        self._exports_each_checkpoint = checkpoint_and_export
        self._export_strategies: list[ExportStrategy] = []
        self.reset_export_strategies(export_strategies)

    def extend_train_hooks(self, additional_hooks: Iterable[Hook]) -> None:
        self._train_hooks += replace_monitors_with_hooks(additional_hooks, self.estimator)

    def reset_export_strategies(self, new_export_strategies: Any = None) -> list[ExportStrategy]:
        """Returns the former ones."""
        is_one = isinstance(new_export_strategies, ExportStrategy)
        strategies = [new_export_strategies] if is_one else list(new_export_strategies or ())
        if not all(isinstance(strategy, ExportStrategy) for strategy in strategies):
            raise ValueError("export_strategies must be an ExportStrategy, or a list of them.")
        former, self._export_strategies = self._export_strategies, strategies
        return former

    def train(self, delay_secs: float | None = None) -> Estimator:
        time.sleep(delay_secs or 0)
        return self._train(max_steps=self.train_steps)

    def evaluate(self, delay_secs: float | None = None, name: str | None = None) -> Metrics:
        time.sleep(self._eval_delay_secs if delay_secs is None else delay_secs)
        return self._evaluate(name or "one_pass")

    def train_and_evaluate(self) -> tuple[Metrics, list[Any]]:
        """Also evaluates each checkpoint that is `min_eval_frequency` steps past the last such."""
        config = self.estimator.config
        has_cadence = config.save_checkpoints_secs or config.save_checkpoints_steps
        if self._exports_each_checkpoint and has_cadence:
            listener = _Evaluating(0, lambda: self._evaluate_and_export("intermediate_export"))
            self._train(listener, max_steps=self.train_steps)
            return listener.result or self._evaluate_and_export()
        listener = _Evaluating(self._min_eval_frequency, self._evaluate, self.train_steps)
        self._train(listener if self._min_eval_frequency else None, max_steps=self.train_steps)
        return self._evaluate_and_export()

    def local_run(self) -> tuple[Metrics, list[Any]]:
        usual, self._min_eval_frequency = self._min_eval_frequency, self._local_eval_frequency or 0
        try:
            return self.train_and_evaluate()
        finally:
            self._min_eval_frequency = usual

    def continuous_train_and_eval(
        self, continuous_eval_predicate_fn: Any = None
    ) -> tuple[Metrics | None, list[Any] | None]:
        """Takes turns. By default, a turn trains a tenth of `train_steps`, or else 1,000 steps."""
        tenth = None if self.train_steps is None else self.train_steps // 10
        steps = self._steps_per_iteration or (1000 if tenth is None else tenth)
        metrics, exports, checkpoint = None, None, None
        while _goes_on(continuous_eval_predicate_fn, metrics, checkpoint) and not self._is_done(
            metrics
        ):
            self._train(steps=steps)
            checkpoint = self.estimator.latest_checkpoint()
            metrics, exports = self._evaluate_and_export("one_pass", checkpoint)
        return metrics, exports

    def continuous_eval(
        self,
        delay_secs: float | None = None,
        throttle_delay_secs: float | None = None,
        evaluate_checkpoint_only_once: bool = True,
        continuous_eval_predicate_fn: Any = None,
        name: str = "continuous",
    ) -> None:
        """Evaluates and exports what another process saves, until that reaches `train_steps`."""
        waits, only_once = (delay_secs, throttle_delay_secs), evaluate_checkpoint_only_once
        self._watch(
            self._evaluate_and_export, *waits, only_once, continuous_eval_predicate_fn, name
        )

    def continuous_eval_on_train_data(
        self,
        delay_secs: float | None = None,
        throttle_delay_secs: float | None = None,
        continuous_eval_predicate_fn: Any = None,
        name: str = "continuous_on_train_data",
    ) -> None:
        def evaluate(name: str, checkpoint: str) -> tuple[Metrics, list[Any]]:
            return self._evaluate(name, checkpoint, self._train_input_fn), []

        self._watch(
            evaluate, delay_secs, throttle_delay_secs, True, continuous_eval_predicate_fn, name
        )

    def test(self) -> Metrics:
        """Trains, evaluates and exports with one step of each."""
        self._train(steps=1)
        metrics = self.estimator.evaluate(self._eval_input_fn, steps=1, name="one_pass")
        self._export(metrics, None)
        return metrics

    def run_std_server(self) -> None:
        raise UsageError("run_std_server needs a cluster. Use tf.estimator.train_and_evaluate.")

    def _train(self, listener: Any = None, **limit: int | None) -> Estimator:
        listeners = [*self._listeners, listener] if listener else self._listeners
        return self.estimator.train(
            self._train_input_fn, self._train_hooks, saving_listeners=listeners, **limit
        )

    def _evaluate(
        self, name: str | None = None, checkpoint: str | None = None, input_fn: Any = None
    ) -> Metrics:
        input_fn = input_fn or self._eval_input_fn
        return self.estimator.evaluate(
            input_fn, self.eval_steps, self._eval_hooks, checkpoint, name
        )

    def _export(self, metrics: Metrics, checkpoint: str | None) -> list[Any]:
        folder = os.path.join(self.estimator.model_dir, "export")
        return [
            strategy.export(
                self.estimator,
                os.fsencode(os.path.join(folder, strategy.name)),
                checkpoint,
                metrics,
            )
            for strategy in self._export_strategies
        ]

    def _evaluate_and_export(
        self, name: str | None = None, checkpoint: str | None = None
    ) -> tuple[Metrics, list[Any]]:
        metrics = self._evaluate(name, checkpoint)
        return metrics, self._export(metrics, checkpoint)

    def _is_done(self, metrics: Metrics | None) -> bool:
        return bool(metrics and self.train_steps and metrics["global_step"] >= self.train_steps)

    def _watch(
        self,
        evaluate: Callable[[str, str], tuple[Metrics, list[Any]]],
        delay: float | None,
        throttle: float | None,
        only_once: bool,
        predicate: Any,
        name: str,
    ) -> None:
        time.sleep(self._eval_delay_secs if delay is None else delay)
        throttle = self._throttle_secs if throttle is None else throttle
        metrics: Metrics | None = None
        evaluated = None
        while _goes_on(predicate, metrics, evaluated) and not self._is_done(metrics):
            start, checkpoint, metrics = time.monotonic(), self.estimator.latest_checkpoint(), {}
            if checkpoint and not (only_once and checkpoint == evaluated):
                (metrics, _), evaluated = evaluate(name, checkpoint), checkpoint
            if not self._is_done(metrics):
                time.sleep(max(0, start + throttle - time.monotonic()))


class _Evaluating(tf.compat.v1.train.CheckpointSaverListener):
    def __init__(
        self, steps: int, evaluate: Callable[[], Any], last_step: int | None = None
    ) -> None:
        self._steps, self._evaluate, self._last_step = steps, evaluate, last_step
        self._evaluated_step = 0
        self.result: Any = None

    def after_save(self, session: Session, global_step_value: int) -> None:
        is_due = global_step_value >= self._evaluated_step + self._steps
        if is_due and global_step_value != self._last_step:
            self._evaluated_step, self.result = global_step_value, self._evaluate()


def _goes_on(predicate: Any, metrics: Metrics | None, checkpoint: str | None) -> bool:
    if predicate is None:
        return True
    if "checkpoint_path" in inspect.signature(predicate).parameters:
        return predicate(metrics, checkpoint_path=checkpoint)
    return predicate(metrics)


def run(
    experiment_fn: Any,
    output_dir: str | None = None,
    schedule: str | None = None,
    run_config: RunConfig | None = None,
    hparams: Any = None,
) -> Any:
    """Makes the Experiment, and calls its method `schedule`, by default `train_and_evaluate`."""
    if bool(output_dir) == (run_config is not None) or (output_dir and hparams is not None):
        raise ValueError("Give learn_runner.run either output_dir, or run_config and any hparams.")
    if run_config is not None and not run_config.model_dir:
        raise ValueError("The run_config of learn_runner.run needs a model_dir.")
    experiment = experiment_fn(output_dir) if output_dir else experiment_fn(run_config, hparams)
    if not isinstance(experiment, Experiment):
        raise TypeError(f"experiment_fn must return an Experiment, but returned {experiment!r}.")
    method = getattr(experiment, schedule or "train_and_evaluate", None)
    if not callable(method):
        raise ValueError(f"The schedule '{schedule}' is not a method of the Experiment.")
    return method()
