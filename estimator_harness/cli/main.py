"""The two entry points: the `estimator-harness` command, and `eh.main` for a model's own binary."""

import importlib
import itertools
import os
import select
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from absl import flags

from estimator_harness import signals, streams
from estimator_harness.api.trial import EstimatorTrial
from estimator_harness.cli import parsing
from estimator_harness.cli.commands import COMMANDS, EXEC
from estimator_harness.compat import missing_names, versions
from estimator_harness.errors import HarnessError, Interrupted, UsageError, suggest, user_traceback
from estimator_harness.loading import user_flags
from estimator_harness.loading.model_source import Model, locate

_PROGRAM = "estimator-harness"


def run() -> NoReturn:
    exit_after(lambda: dispatch(sys.argv[1:], is_whole_process=True))


def main(trial: type[EstimatorTrial]) -> NoReturn:
    """Makes a model's file a binary: it trains, or runs the command that it is given."""
    exit_after(lambda: dispatch(sys.argv[1:], trial))


def exit_after(job: Callable[[], int | None]) -> NoReturn:
    status = exit_status(job)
    if status - 128 in signals.STOP_SIGNALS:
        signals.ignore_notices()
        streams.Tolerant(sys.stdout).flush()
    sys.exit(status)


def exit_status(job: Callable[[], int | None]) -> int:
    try:
        with missing_names.explained():
            status = job() or 0
        sys.stdout.flush()
        return status
    except HarnessError as error:
        streams.print_to_stderr(f"Error: {error}")
        return error.exit_status
    except Interrupted as interruption:
        return interruption.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if isinstance(error, BrokenPipeError) and _stdout_is_gone():
            return 128 + signal.SIGPIPE
        streams.print_to_stderr(user_traceback(error))
        return 1


def _stdout_is_gone() -> bool:
    """True after a reader such as `head` has had enough."""
    poller = select.poll()
    poller.register(1, select.POLLERR)
    if is_gone := bool(poller.poll(0)):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Or Python's last flush would fail too.
    return is_gone


def dispatch(
    arguments: Sequence[str], trial: Model | None = None, *, is_whole_process: bool = False
) -> int | None:
    """`trial` is that of a binary, whose file has been imported."""
    program = os.path.basename(sys.argv[0]) if trial else _PROGRAM
    if not trial and arguments[:1] == ["exec"]:
        return _exec(arguments[1:], is_whole_process)
    if not trial and arguments[:1] == ["--version"]:
        print(f"{_PROGRAM} {versions.installed(_PROGRAM)}")
        return 0
    arguments = parsing.expand_flagfiles(arguments)
    wants_help = bool(parsing.HELP_FLAGS & set(arguments))
    if trial and not wants_help:
        importlib.import_module("absl.logging")  # Which defines its flags.
        arguments = user_flags.take_from(arguments)
        user_flags.start_logging()
    name = next(iter(arguments[:1]), "-")
    if name.startswith("-") and (wants_help or not trial):
        print(_overview(program, trial), file=sys.stdout if wants_help else sys.stderr)
        return 0 if wants_help else UsageError.exit_status
    name, arguments = ("train", arguments) if name.startswith("-") else (name, arguments[1:])
    if name not in COMMANDS:
        known = [*COMMANDS, "exec"]
        raise UsageError(
            f"There is no command '{name}'.{suggest(name, known)} See: {program} --help"
        )
    command = COMMANDS[name]
    takes_trial = trial is not None and command.operands == ["model"]
    if wants_help:
        print(command.help(program, has_operand=not takes_trial))
        return 0

    given, rest = command.parse(arguments)
    operands: list[object] = [trial] if takes_trial else []
    for _ in () if takes_trial else command.operands:
        operand = next((word for word in rest if not word.startswith("-")), None)
        if operand is None:
            command.check(given, rest)
            wanted = " and ".join(map(str.upper, command.operands))
            article = "a " * (len(command.operands) == 1)
            raise UsageError(f"{name} needs {article}{wanted}. See: {name} --help")
        rest.remove(operand)
        operands.append(operand)
    command.check(given, rest)
    if trial and "model" in command.flags:
        given.setdefault("model", trial)
    if trial and "run_dir" in command.flags and "run_dir" in flags.FLAGS:
        given.setdefault("run_dir", flags.FLAGS.run_dir)
    return command.function(*operands, *rest, **given)


def _exec(arguments: Sequence[str], is_whole_process: bool) -> int | None:
    given, rest = EXEC.parse(arguments)
    unknown_flags = list(itertools.takewhile(lambda word: word.startswith("-"), rest))
    if parsing.HELP_FLAGS.intersection(unknown_flags):
        print(EXEC.help(_PROGRAM))
        return 0
    EXEC.check(given, unknown_flags)
    if not rest:
        raise UsageError("exec needs a script, or -m and a module. See: exec --help")
    return EXEC.function(*rest, **given, ends_the_process=is_whole_process)


def _overview(program: str, trial: Model | None) -> str:
    summaries = {name: command.summary for name, command in COMMANDS.items()}
    if trial is None:
        summaries["exec"] = EXEC.summary
    lines = [
        f"Usage: {program} {'[COMMAND]' if trial else 'COMMAND'} [ARGUMENT ...]\n",
        *(f"  {name:17}{summary}" for name, summary in summaries.items()),
        f"\n`{program} COMMAND --help` shows a command's flags.",
    ]
    if trial:
        lines.append(f"With no command, it trains {locate(trial).load().__name__}.")
        lines.append(user_flags.help_text(full="--helpfull" in sys.argv))
    return "\n".join(lines).rstrip()
