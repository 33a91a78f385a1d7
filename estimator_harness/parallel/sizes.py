"""Lengths that may be unknown while a graph is built, such as `8` or `3 * batch * time`."""

import collections
import dataclasses
import math
from collections.abc import Iterable


@dataclasses.dataclass(frozen=True)
class Size:
    """A number times any unknowns. Sizes that compare equal are equal in every step."""

    factor: int
    unknowns: tuple[str, ...] = ()

    @classmethod
    def unknown(cls, name: str) -> "Size":
        return cls(1, (name,))

    @property
    def number(self) -> int | None:
        return None if self.unknowns else self.factor

    def __mul__(self, other: "Size") -> "Size":
        factor = self.factor * other.factor
        return Size(factor, tuple(sorted(self.unknowns + other.unknowns)) if factor else ())

    def divided_by(self, other: "Size") -> "Size | None":
        """Returns the quotient, or None unless the division is certain to leave no remainder."""
        if not other.factor or self.factor % other.factor:
            return None
        unknowns = collections.Counter(self.unknowns)
        unknowns.subtract(other.unknowns)
        if any(count < 0 for count in unknowns.values()):
            return None
        return Size(self.factor // other.factor, tuple(sorted(unknowns.elements())))


ZERO = Size(0)
ONE = Size(1)
MINUS_ONE = Size(-1)

Dims = tuple[Size, ...]


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes, start=ONE)
