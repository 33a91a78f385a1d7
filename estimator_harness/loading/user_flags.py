"""The absl flags that a model defines for itself. A run records them, like its config."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence

from absl import flags

from estimator_harness.errors import UsageError

_LIBRARIES = ("absl", "tensorflow", "tensorflow_estimator", "tf_keras", "keras", "tensorboard")


def parse(arguments: Sequence[str]) -> None:
    """Gives values to flags, once the model that defines them has been imported."""
    for argument in arguments:
        name = argument.lstrip("-").partition("=")[0]
        if argument.startswith("-") and name in flags.FLAGS:
            # Otherwise a flag with several values would add to its old ones.
            flags.FLAGS[name].unparse()
    try:
        if arguments or not flags.FLAGS.is_parsed():
            _, *rest = flags.FLAGS(["estimator-harness", *arguments])
            if rest:
                raise UsageError(f"Unexpected argument '{rest[0]}'. See --help.")
    except flags.Error as error:
        raise _refusal(error) from None


@contextlib.contextmanager
def as_recorded(values: dict[str, list[str]]) -> Iterator[None]:
    """Gives the user's flags the values of a run for a while, and the others their defaults."""
    changed = {*values, *recorded()}
    saved = {name: dict(vars(flags.FLAGS[name])) for name in changed if name in flags.FLAGS}
    try:
        for name in saved:
            flags.FLAGS[name].unparse()
        parse([argument for arguments in values.values() for argument in arguments])
        yield
    finally:
        for name, fields in saved.items():
            vars(flags.FLAGS[name]).update(fields)


def take_from(arguments: Sequence[str]) -> list[str]:
    """Parses the flags that a binary has defined, and returns the other arguments."""
    try:
        return flags.FLAGS(["estimator-harness", *arguments], known_only=True)[1:]
    except flags.Error as error:
        raise _refusal(error) from None


def logs_as_a_binary() -> bool:
    absl_logging = sys.modules.get("absl.logging")
    return absl_logging is not None and absl_logging.get_absl_handler() in logging.root.handlers


def has_logging_flags() -> bool:
    defined = flags.FLAGS.flags_by_module_dict().get("absl.logging", ())
    return any(flag.present for flag in defined)


def start_logging() -> None:
    """Does for absl's logging what `app.run` would, once the flags are parsed."""
    from absl import logging as absl_logging

    absl_logging.use_absl_handler()
    if flags.FLAGS["verbosity"].using_default_value:
        absl_logging.set_verbosity(absl_logging.INFO)
    if flags.FLAGS["log_dir"].present and not flags.FLAGS.logtostderr:
        try:
            os.makedirs(flags.FLAGS.log_dir, exist_ok=True)
            absl_logging.get_absl_handler().use_absl_log_file()
        except OSError as error:
            raise UsageError(f"Can't write to --log_dir={flags.FLAGS.log_dir}: {error}.") from None


def help_text(*, full: bool) -> str:
    modules = [name for name in flags.FLAGS.flags_by_module_dict() if full or _is_user_module(name)]
    return "".join(map(flags.FLAGS.module_help, modules))


def _refusal(error: Exception) -> UsageError:
    cause = str(error).rstrip(" .")
    cause = f"{cause.rstrip(' ?')}?" if cause.endswith("?") else f"{cause}."
    if isinstance(error, flags.UnrecognizedFlagError):
        cause += " The config is changed with --set=KEY=VALUE or --set=hyperparameters.NAME=VALUE."
    return UsageError(f"{cause} See --help.")


def _is_user_module(module: str) -> bool:
    # A binary's own flags are filed under its path.
    return module.endswith(".py") or module.partition(".")[0] not in _LIBRARIES


def recorded() -> dict[str, list[str]]:
    """The user's flags that differ from their defaults, each as the arguments that say so."""
    return {
        flag.name: _arguments(flag)
        for module, flag in _changed()
        if _is_user_module(module) and flag.name != "run_dir"
    }


def for_workers(given: Sequence[str]) -> list[str]:
    """The arguments that give another process the user's flags, and absl's for logging.

    `given` are for flags that the model defines, which may not have been imported yet.
    """
    names = {word.lstrip("-").partition("=")[0] for word in given if word.startswith("-")}
    logging_flags = flags.FLAGS.flags_by_module_dict().get("absl.logging", ())
    passed = [flag for module, flag in _changed() if _is_user_module(module)]
    passed += [flag for flag in logging_flags if flag.present or flag.value != flag.default]
    others = (flag for flag in passed if not names & {flag.name, flag.short_name})
    return [*(argument for flag in others for argument in _arguments(flag)), *given]


def _changed() -> Iterator[tuple[str, flags.Flag]]:
    for module, defined in flags.FLAGS.flags_by_module_dict().items():
        for flag in defined:
            is_current = flag.name in flags.FLAGS and flags.FLAGS[flag.name] is flag
            if is_current and flag.value != flag.default and flag.value is not None:
                yield module, flag


def _arguments(flag: flags.Flag) -> list[str]:
    text = flag.serialize()
    return text.splitlines() if isinstance(flag, flags.MultiFlag) else [text]
