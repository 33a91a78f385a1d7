"""How large a config may be. An alias or a merge key counts as what it expands to."""

import dataclasses

from estimator_harness.errors import UsageError

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 200_000
MAX_CHARACTERS = 2**22


@dataclasses.dataclass
class Size:
    """A running count, which refuses a config as soon as it passes a limit."""

    values: int = 0
    characters: int = 0

    def add(self, values: int, characters: int) -> None:
        self.values += values
        self.characters += characters
        if self.values > MAX_VALUES:
            raise _refusal(f"{MAX_VALUES:,} values")
        if self.characters > MAX_CHARACTERS:
            raise _refusal(f"{MAX_CHARACTERS:,} characters of text")


def _refusal(limit: str) -> UsageError:
    return UsageError(
        f"The config has more than {limit}, with its aliases and merge keys expanded. Keep large "
        "values in a file of their own, and put its path under 'data'."
    )
