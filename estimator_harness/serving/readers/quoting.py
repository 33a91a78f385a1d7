"""Whether the quote marks in a file with tabs or bars enclose cells, or are part of the text.

Spreadsheets and pandas quote such cells as they do in CSV. Databases and most corpora never quote.
"""

import re
from collections.abc import Collection, Sequence

# The separators of the files that come both ways.
SEPARATORS = "\t|"
# How many lines are searched for a sign that nothing is quoted.
SAMPLE_LINES = 1000

# A writer has no cause to quote such a cell, unless it quotes the header too.
_NEEDLESSLY_QUOTED = re.compile(r'"(?!\s)[^",;|]+(?<!\s)"')


def is_unquoted(lines: Sequence[str], separator: str, width: int) -> bool:
    """Whether each line is a whole row, and one has quote marks that no quoting would leave."""
    if any(len(_split(line, separator)) != width for line in lines if line.strip()):
        return False
    border = rf"[{re.escape(separator)}\r\n]"
    # With one column, the lines of a quoted cell look like rows, and the sample may end among them.
    end = rf'"(?={border}|\Z)' if width > 1 else rf'("(?={border}|\Z)|\Z)'
    quoted_cell = rf'(^|(?<={border})) *"[^"]*(""[^"]*)*{end}'
    return '"' in re.sub(quoted_cell, "", "".join(lines))


def doubt(lines: Sequence[str], separator: str, width: int, wanted: Collection[int]) -> str | None:
    """Returns why a row's quote marks could as well be part of its text, or None."""
    if '"' not in lines[0]:
        return None
    first, last = _split(lines[0], separator), _split(lines[-1], separator)
    if len(first) != width or len(last) != width:
        return None
    if len(lines) > 1:
        return f"its quote marks may join {len(lines)} lines into one row, or be part of the text"
    for index in wanted:
        if _NEEDLESSLY_QUOTED.fullmatch(first[index]):
            return f"the quote marks in {first[index]:.60} may or may not be part of the text"
    return None


def _split(line: str, separator: str) -> list[str]:
    return line.rstrip("\r\n").split(separator)
