"""The arguments of `exec`: flags before the script are the harness's, and the rest the script's."""

import dataclasses
from collections.abc import Sequence

from estimator_harness.commands.exec import Script
from estimator_harness.errors import UsageError, suggest

USAGE = "exec [--tf1] (SCRIPT | -m MODULE) [ARG ...]"
SUMMARY = "Run an unedited Estimator script, with its own arguments."
FLAGS = {
    "--tf1": "Make `import tensorflow` give TensorFlow 1.15's interface and behaviour.",
    "-m": "Run the module that follows, as `python -m` would.",
}
HELP_FLAGS = {"-h", "--help", "-help", "--helpshort", "--helpfull"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExecArguments:
    script: Script
    tf1: bool


def parse(arguments: Sequence[str]) -> ExecArguments | None:
    """None if they ask for help."""
    rest, tf1 = list(arguments), False
    while rest and rest[0].startswith("-") and rest[0] != "-m":
        flag = rest.pop(0)
        if flag in HELP_FLAGS:
            return None
        if flag == "--tf1":
            tf1 = True
        else:
            raise UsageError(
                f"exec has no flag {flag}.{suggest(flag.partition('=')[0], FLAGS)} The script's "
                f"own flags go after it: {USAGE}"
            )
    if is_module := rest[:1] == ["-m"]:
        del rest[0]
        if not rest or rest[0].startswith("-"):
            raise UsageError(f"-m needs a module's name right after it: {USAGE}")
    if not rest:
        raise UsageError(f"exec needs a script: {USAGE}")
    return ExecArguments(script=Script(rest[0], tuple(rest[1:]), is_module), tf1=tf1)


def help_text(program: str) -> str:
    flags = (f"  {flag:8}{meaning}" for flag, meaning in FLAGS.items())
    return "\n".join([f"Usage: {program} {USAGE}\n\n{SUMMARY}\n", *flags])
