"""Reads a command's arguments with absl, on flags that no other module can see.

absl's `argparse_flags` can't do this job: it refuses `--json=false` and `-run_dir=DIR`.
"""

import dataclasses
import difflib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from absl import flags

from estimator_harness.errors import UsageError, suggest

HELP_FLAGS = {"-h", "--help", "-help", "--helpshort", "--helpfull"}

_Define = Callable[..., Any]
_FLAGS: dict[str, tuple[_Define, Any, str, str]] = {
    # name: how it is defined, its default, its value's name in the usage, its help
    "run_dir": (flags.DEFINE_string, None, "DIR", "The run's folder. Default: runs/NAME."),
    "config": (flags.DEFINE_multi_string, [], "FILE", "A YAML or JSON config. May be repeated."),
    "set": (flags.DEFINE_multi_string, [], "KEY=VALUE", "One config key. May be repeated."),
    "checkpoint": (flags.DEFINE_string, "latest", "WHICH", "latest (default), best, or a step."),
    "model": (flags.DEFINE_string, None, "MODEL", "The run's model, where it has moved."),
    "json": (flags.DEFINE_boolean, False, "", "Print JSON."),
    "input": (flags.DEFINE_string, None, "FILE", "CSV, JSON Lines, Parquet or TFRecords; a glob."),
    "keep": (flags.DEFINE_multi_string, [], "COLUMN,...", "Input columns to copy into the output."),
    "output": (flags.DEFINE_string, None, "PATH", "Where to write."),
    "export": (flags.DEFINE_string, None, "NAME", "Which export. Default: the first."),
    "signature": (flags.DEFINE_string, None, "NAME", "Which signature. Default: serving_default."),
    "label": (flags.DEFINE_string, None, "COLUMN", "The input's column with the right answers."),
    "prediction": (flags.DEFINE_string, None, "OUTPUT", "The model's output to score."),
    "weight": (flags.DEFINE_string, None, "COLUMN", "The input's column with each row's weight."),
    "slice_by": (flags.DEFINE_multi_string, [], "COLUMN,...", "Also score each of their values."),
    "baseline": (flags.DEFINE_string, None, "MODEL", "Another model to score on the same rows."),
    "require": (flags.DEFINE_multi_string, [], "CONDITION", "Such as 'auc>=0.7'. May be repeated."),
    "tolerance": (
        flags.DEFINE_float,
        1e-5,
        "NUMBER",
        "Relative to the values' size. Default: 1e-5.",
    ),
    "tf1": (flags.DEFINE_boolean, False, "", "Give the script TensorFlow 1.15's interface."),
    "managed": (flags.DEFINE_boolean, False, "", "Add exact resume and workers."),
    "m": (flags.DEFINE_boolean, False, "", "SCRIPT is a module, as with `python -m`."),
    "mpi": (flags.DEFINE_boolean, False, "", "Build with MPI too, for mpirun."),
    "nccl": (flags.DEFINE_boolean, False, "", "Build with NCCL, for GPUs."),
}


@dataclasses.dataclass(frozen=True)
class Command:
    """A function's signature is its command's: its operands first, then a keyword for each flag.

    Between the two, `*user_flags` takes the model's flags, and `*more` takes further operands.
    With `*arguments`, the flags end at the operand, and all that follows is passed on untouched.
    """

    name: str
    function: Callable[..., int | None]

    @property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())

    @property
    def operands(self) -> list[str]:
        return [p.name for p in self._parameters if p.kind is p.POSITIONAL_ONLY]

    @property
    def flags(self) -> dict[str, bool]:
        """Each flag's name, and whether it is required."""
        keywords = (p for p in self._parameters if p.kind is p.KEYWORD_ONLY and p.name in _FLAGS)
        return {keyword.name: keyword.default is keyword.empty for keyword in keywords}

    @property
    def rest(self) -> str | None:
        """The name of the parameter that takes the remaining arguments."""
        return next((p.name for p in self._parameters if p.kind is p.VAR_POSITIONAL), None)

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.function) or "").partition("\n")[0]

    def help(self, program: str, *, has_operand: bool = True) -> str:
        spelled = {name: _spelled(name) for name in self.flags}
        options = [text if self.flags[name] else f"[{text}]" for name, text in spelled.items()]
        operands = [name.upper() for name in self.operands if has_operand]
        if self.rest == "more":
            operands.append("...")
        words = [program, self.name, *operands, *options]
        if self.rest == "arguments":
            words = [program, self.name, *options, *operands, "[ARG ...]"]
        lines = [f"  {text:24}{_FLAGS[name][3]}" for name, text in spelled.items()]
        parts = [f"Usage: {' '.join(words)}", inspect.getdoc(self.function), "\n".join(lines)]
        return "\n\n".join(filter(None, parts))

    def parse(self, arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
        """Returns the values of the flags that were given, and the other arguments."""
        values = flags.FlagValues()
        values.set_gnu_getopt(self.rest != "arguments")
        for name in self.flags:
            define, default, _, text = _FLAGS[name]
            define(name, default, text, flag_values=values)
        try:
            _, *rest = values([self.name, *arguments], known_only=True)
        except flags.Error as error:
            raise UsageError(f"{str(error).rstrip('.')}. See: {self.name} --help") from None
        return {name: values[name].value for name in self.flags if values[name].present}, rest

    def check(self, given: dict[str, Any], rest: Sequence[str]) -> None:
        """Refuses what is missing, and what is left over and can't be a flag of the model's."""
        takes_user_flags = self.rest == "user_flags"
        for argument in rest:
            name = argument.lstrip("-").partition("=")[0]
            is_typo = difflib.get_close_matches(name, self.flags, cutoff=0.85)
            if argument.startswith("-") and (is_typo or not takes_user_flags):
                hint = suggest(f"--{name}", (f"--{flag}" for flag in self.flags))
                if self.rest == "arguments":
                    hint += " The script's own flags go after it."
                raise UsageError(f"{self.name} has no flag --{name}.{hint} See: {self.name} --help")
        if rest and not (self.rest == "more" or (takes_user_flags and rest[0].startswith("-"))):
            is_assignment = "set" in self.flags and "=" in rest[0]
            hint = f" Did you mean --set={rest[0]}?" if is_assignment else ""
            raise UsageError(f"Unexpected argument '{rest[0]}'.{hint} See: {self.name} --help")
        for name, is_required in self.flags.items():
            if is_required and not given.get(name):
                raise UsageError(f"{self.name} needs --{name}={_FLAGS[name][2]}.")


def _spelled(flag: str) -> str:
    return f"-{flag}" if len(flag) == 1 else f"--{flag}={_FLAGS[flag][2]}".rstrip("=")


def expand_flagfiles(arguments: Sequence[str]) -> list[str]:
    try:
        return flags.FlagValues().read_flags_from_files(list(arguments), force_gnu=True)
    except (flags.Error, UnicodeDecodeError) as error:
        cause = str(error).removeprefix("ERROR:: Unable to open flagfile: ")
        raise UsageError(f"Can't read a flagfile: {cause}") from None
