"""The arguments of `exec`: flags before the script are the harness's, and the rest the script's."""

import dataclasses
from collections.abc import Sequence

from estimator_harness.errors import UsageError, suggest
from estimator_harness.scripts.script import Script

USAGE = (
    "exec [--tf1] [--managed] [--config=FILE] [--set=KEY=VALUE ...] (SCRIPT | -m MODULE) [ARG ...]"
)
SUMMARY = "Run an unedited Estimator script, with its own arguments."
FLAGS = {
    "--tf1": "Make `import tensorflow` give TensorFlow 1.15's interface and behaviour.",
    "--managed": "Train on the harness's loop, with exact resume and workers.",
    "--config": "With --managed, a YAML file of config keys. It can be repeated.",
    "--set": "With --managed, one config key, such as workers=2. It can be repeated.",
    "-m": "Run the module that follows, as `python -m` would.",
}
HELP_FLAGS = {"-h", "--help", "-help", "--helpshort", "--helpfull"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExecArguments:
    script: Script
    tf1: bool
    managed: bool
    config_files: list[str]
    assignments: list[str]


def parse(arguments: Sequence[str]) -> ExecArguments | None:
    """None if they ask for help."""
    rest, switches = list(arguments), set()
    values: dict[str, list[str]] = {"--config": [], "--set": []}
    while rest and rest[0].startswith("-") and rest[0] != "-m":
        flag = rest.pop(0)
        name, has_value, value = flag.partition("=")
        if flag in HELP_FLAGS:
            return None
        if flag in ("--tf1", "--managed"):
            switches.add(flag)
        elif name in values and (value or (rest and not has_value)):
            values[name].append(value or rest.pop(0))
        elif name in FLAGS:
            fix = "needs a value" if name in values else "takes no value"
            raise UsageError(f"exec's {name} {fix}: {USAGE}")
        else:
            raise UsageError(
                f"exec has no flag {flag}.{suggest(name, FLAGS)} The script's own flags go after "
                f"it: {USAGE}"
            )
    if any(values.values()) and "--managed" not in switches:
        raise UsageError(
            "exec's --config and --set need --managed. If they are the script's own flags, put "
            "them after the script."
        )
    if is_module := rest[:1] == ["-m"]:
        del rest[0]
        if not rest or rest[0].startswith("-"):
            raise UsageError(f"-m needs a module's name right after it: {USAGE}")
    if not rest:
        raise UsageError(f"exec needs a script: {USAGE}")
    return ExecArguments(
        script=Script(rest[0], tuple(rest[1:]), is_module),
        tf1="--tf1" in switches,
        managed="--managed" in switches,
        config_files=values["--config"],
        assignments=values["--set"],
    )


def help_text(program: str) -> str:
    flags = (f"  {flag:11}{meaning}" for flag, meaning in FLAGS.items())
    return "\n".join([f"Usage: {program} {USAGE}\n\n{SUMMARY}\n", *flags])
