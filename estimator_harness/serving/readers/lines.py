"""A text file's lines, within the limits."""

import io
import json
import math
import re
from collections.abc import Iterator
from typing import Any

from estimator_harness.errors import UsageError

MAX_LINE_CHARACTERS = 2**24

_UNDECODED = re.compile("[\udc80-\udcff\0]")


class Lines:
    def __init__(self, source: str, stream: Any) -> None:
        """`stream` is binary, and can `peek`."""
        self.source = source
        self.characters = 0
        encoding = json.detect_encoding(stream.peek(4)[:4])  # By the byte order mark.
        self._file = io.TextIOWrapper(stream, encoding, "surrogateescape", newline="")
        self._read = self._lines()
        self._ahead: list[str] = []

    def head(self, count: int, characters: float = math.inf) -> list[str]:
        """Returns the lines up to the `count`-th that is not blank, or to that many characters.

        It does not consume them.
        """
        found = sum(bool(line.strip()) for line in self._ahead)
        size = sum(map(len, self._ahead))
        while found < count and size < characters and (line := next(self._read, None)) is not None:
            self._ahead.append(line)
            found += bool(line.strip())
            size += len(line)
        return self._ahead

    def __iter__(self) -> Iterator[str]:
        for lines in (self._ahead, self._read):
            for line in lines:
                self.characters += len(line)
                yield line

    def error(self, number: int, problem: str) -> UsageError:
        return UsageError(f"{self.source}, line {number}: {problem}.")

    def _lines(self) -> Iterator[str]:
        number = 1
        while True:
            try:
                line = self._file.readline(MAX_LINE_CHARACTERS + 1)
            except UnicodeError:
                line = "\0"
            if not line:
                return
            if len(line) > MAX_LINE_CHARACTERS:
                raise self.error(number, f"it is over {MAX_LINE_CHARACTERS:,} characters")
            if (not line.isascii() or "\0" in line) and _UNDECODED.search(line):
                raise self.error(number, "it is not UTF-8 text. Save the file as UTF-8")
            yield line
            number += 1
