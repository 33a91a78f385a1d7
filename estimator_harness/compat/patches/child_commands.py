"""What a child process may do to files, as far as its command line shows.

Only a plain use of a known program shows anything. Any other child may read every file.
"""

import dataclasses
import glob
import os
import re
import shlex
from typing import Any

# They change no file and read none of a script's, unless their output is redirected.
_HARMLESS = {
    *("true", "false", "echo", "sleep", "date", "hostname", "uname", "whoami", "nproc"),
    *("nvidia-smi", "free", "df", "ps", "uptime", "sync"),
}
# They read no file's content.
_ON_NAMES = {"mkdir", "rm", "rmdir", "mv", "touch", "ls", "test"}
_SHELLS = {"sh", "bash", "dash"}
_SEPARATORS = {";", "&&", "||", "|", "&"}


@dataclasses.dataclass(frozen=True)
class ChildCommand:
    # The paths that its arguments may name.
    paths: tuple[str, ...] = ()
    # The files and folders whose contents it may read, or None for any.
    reads: tuple[str, ...] | None = None
    is_harmless: bool = False


def parse(command: Any, folder: Any = None) -> ChildCommand:
    """Takes a shell's command line, or a program with its arguments."""
    is_line = isinstance(command, str | bytes | os.PathLike)
    words = [os.fsdecode(word) for word in ([command] if is_line else command)]
    if len(words) == 3 and os.path.basename(words[0]) in _SHELLS and words[1] == "-c":
        is_line, words = True, words[2:]
    is_plain = not is_line or not re.search(r"[$`~{(\n]", words[0])
    commands = _split(words[0]) if is_line else [words]
    folder = os.path.abspath(os.fsdecode(folder or os.curdir))
    programs = {os.path.basename(simple[0]) for simple in commands}
    if is_plain and programs <= _HARMLESS and not any(">" in word for word in words):
        return ChildCommand(reads=(), is_harmless=True)

    def paths_in(chosen: list[list[str]]) -> tuple[str, ...]:
        arguments = (word for simple in chosen for word in simple[1:] if _may_be_path(word))
        paths = (os.path.normpath(os.path.join(folder, word)) for word in arguments)
        return tuple(match for path in paths for match in glob.glob(path) or [path])

    is_known = is_plain and programs <= {*_HARMLESS, *_ON_NAMES, "cp"}
    copies = [simple for simple in commands if os.path.basename(simple[0]) == "cp"]
    return ChildCommand(paths_in(commands), paths_in(copies) if is_known else None)


def _may_be_path(word: str) -> bool:
    return bool(re.match(r"[\w./*]", word))


def _split(line: str) -> list[list[str]]:
    """The line's simple commands. A line that can't be split counts as an unknown program."""
    commands: list[list[str]] = [[]]
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        for word in lexer:
            if word in _SEPARATORS:
                commands.append([])
            else:
                commands[-1].append(word)
    except ValueError:
        return [[line]]
    return [simple for simple in commands if simple] or [["true"]]
