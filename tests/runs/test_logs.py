"""What the user's own handlers, the screen and the log file each get."""

import contextlib
import logging
import logging.handlers
import sys

import pytest
import tensorflow as tf
from models import FLEXIBLE, batches, trial_of
from support import run_process

import estimator_harness as eh
from estimator_harness import logs

CONFIG = {"max_steps": 2, "hyperparameters": {"global_batch_size": 12}}


@contextlib.contextmanager
def handling(handler, level=logging.INFO, name=None):
    owner = logging.getLogger(name)
    previous = owner.level
    owner.addHandler(handler)
    owner.setLevel(level)
    try:
        yield handler
    finally:
        owner.removeHandler(handler)
        owner.setLevel(previous)


def collecting(**options):
    return handling(logging.handlers.BufferingHandler(10**6), **options)


def messages(handler, name):
    return [record.getMessage() for record in handler.buffer if record.name == name]


def screen_handler(format):
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter(format))
    return handler


def test_the_users_handlers_get_our_records_and_tensorflows(run_dir, capsys):
    def noisy_input():
        tf.compat.v1.logging.warning("from TensorFlow")
        return batches()

    with collecting() as handler:
        eh.train(trial_of(train_input=noisy_input), CONFIG, run_dir=run_dir)
    shown, ours = capsys.readouterr().err, messages(handler, "estimator_harness")
    assert ours and [shown.count(f"{line}\n") for line in ours] == [1] * len(ours)
    assert "from TensorFlow" in messages(handler, "tensorflow") and "from TensorFlow" not in shown


@pytest.mark.parametrize(
    ("format", "level", "expected"),
    [
        ("mine: %(message)s", logging.INFO, "mine: step\nmine: care\nmine: noise\n"),
        ("mine: %(message)s", logging.WARNING, "step\nmine: care\nmine: noise\n"),
        # As absl's call of `basicConfig` leaves it.
        (logging.BASIC_FORMAT, logging.WARNING, "step\nWarning: care\n"),
    ],
)
def test_each_line_is_on_the_screen_once(format, level, expected, capsys):
    with handling(screen_handler(format), level), logs.capture():
        logs.logger.info("step")
        logs.logger.warning("care")
        tf.get_logger().warning("noise")
    assert capsys.readouterr().err == expected


@pytest.mark.any_stack
@pytest.mark.usefixtures("fresh_processes")
def test_the_users_own_lines_stay_on_a_real_screen_and_tensorflows_default_handler_is_silent():
    program = """
import logging
from estimator_harness import logs
logging.getLogger("mine").addHandler(logging.StreamHandler())
with logs.capture():
    logging.getLogger("mine").warning("from the model")
    default = logging.StreamHandler()  # As `tf.get_logger` makes it, on its first call.
    default.setFormatter(logging.Formatter(logging.BASIC_FORMAT))
    logging.getLogger("tensorflow").addHandler(default)
    logging.getLogger("tensorflow").warning("noise")
"""
    assert run_process(sys.executable, "-c", program).stderr == "from the model\n"


def test_the_users_level_holds_for_their_handlers_alone(capsys):
    with collecting(name="estimator_harness", level=logging.WARNING) as handler, logs.capture():
        logs.logger.info("step")
        logs.logger.warning("care")
    assert messages(handler, "estimator_harness") == ["care"]
    assert capsys.readouterr().err == "step\nWarning: care\n"


def test_a_fatal_error_is_in_the_log_file_once(run_dir):
    def broken_input():
        raise KeyError("no such column")

    with pytest.raises(KeyError), logs.capture():
        eh.train(trial_of(train_input=broken_input), CONFIG, run_dir=run_dir)
    log = (run_dir / "logs/worker-0.log").read_text()
    assert log.count("KeyError: 'no such column'") == 1 and "in broken_input" in log


@pytest.mark.local
def test_a_joined_workers_error_is_in_its_log_file(pool_of, run_dir):
    assert any(pool_of("local", 2).train(FLEXIBLE, CONFIG, run_dir, FAULT="raise:1:1").errors)
    logged = [(run_dir / f"logs/worker-{rank}.log").read_text() for rank in range(2)]
    assert all("The job has failed.\nTraceback" in each for each in logged), logged


@pytest.mark.local
@pytest.mark.any_stack
def test_launched_workers_reach_the_users_handlers(run_dir, monkeypatch, capfd):
    monkeypatch.setenv("FAULT", "raise:0:2")
    config = {**CONFIG, "workers": 2, "validate_every": 1, "max_steps": 3}
    with collecting() as handler, pytest.raises(eh.RunError, match="Worker 0 failed"):
        eh.train(FLEXIBLE, config, run_dir=run_dir)
    shown, ours = capfd.readouterr().err, messages(handler, "estimator_harness")
    assert ours and [shown.count(f"{line}\n") for line in ours] == [1] * len(ours)
    assert "Calling model_fn." in messages(handler, "tensorflow")
    assert "Traceback" in (run_dir / "logs/worker-0.log").read_text()


@pytest.mark.parametrize("around", [contextlib.nullcontext, logs.beside_other_output, logs.capture])
def test_also_to_file_copies_our_records_and_closes_the_file(around, tmp_path, capsys):
    file = (tmp_path / "log").open("ab")
    with around():
        with pytest.raises(KeyError), logs.also_to_file(file):
            logs.logger.info("step")
            logging.getLogger("other").debug("noise")
            assert (tmp_path / "log").read_text().endswith("INFO estimator_harness: step\n")
            raise KeyError("no such column")
        logs.logger.info("later")
    log = (tmp_path / "log").read_text()
    assert file.closed and log.endswith("KeyError: 'no such column'\n")
    assert capsys.readouterr().err.count("step\n") == 1
