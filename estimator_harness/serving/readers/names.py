"""Finds the wanted columns among a file's names."""

import collections
import unicodedata
from collections.abc import Collection, Iterable, Sequence

from estimator_harness.errors import UsageError, suggest
from estimator_harness.serving.readers.chunk import Wanted

# A column's position, or the positions of `name[0]`, `name[1]` and so on.
Places = dict[str, int | list[int]]


class AmbiguousName(Exception):
    """Carries what is wrong to the place that knows the line."""


def folded(text: str) -> str:
    """Drops what depends on the typing: case, surrounding spaces, and the encoding of accents."""
    return unicodedata.normalize("NFC", text).strip().casefold()


def locate(wanted: Wanted, names: Sequence[str]) -> Places:
    """Finds each wanted column, by its exact name or else by a folded one.

    A folded name does not count if it could also be another feature's.
    """
    features = set(wanted.features)
    alike = collections.Counter(map(folded, features))
    exact = {name: index for index, name in enumerate(names)}
    loose = collections.defaultdict(list)
    for index, name in enumerate(names):
        loose[folded(name)].append(index)

    def find(name: str) -> int | None:
        if name in exact or alike[folded(name)] > 1:
            return exact.get(name)
        if folded(name) not in loose:
            return None
        first, *others = loose[folded(name)]
        if others:
            raise AmbiguousName(
                f"both '{names[first]}' and '{names[others[0]]}' may be the column '{name}'. "
                "Keep one, or spell it exactly so"
            )
        return first

    places: Places = {}
    for name in (*wanted.features, *wanted.kept):
        spread: list[int] = []
        while name not in exact and (at := find(f"{name}[{len(spread)}]")) is not None:
            spread.append(at)
        if (place := spread or find(name)) is not None:
            places[name] = place
    if wanted.records in exact:
        places[wanted.records] = exact[wanted.records]
    return places


def check_header(source: str, wanted: Wanted, names: Sequence[str]) -> Places:
    """Locates the columns, and refuses a header that lacks one, even an optional feature's."""
    repeated = [name for name, count in collections.Counter(names).items() if name and count > 1]
    if repeated:
        raise UsageError(f"{source}: the column '{repeated[0]}' appears twice. Keep one.")
    try:
        places = locate(wanted, names)
    except AmbiguousName as problem:
        raise UsageError(f"{source}: {problem}.") from None
    missing = [name for name in wanted.features if name not in places]
    has_records = wanted.records in places and len(missing) == len(wanted.features)
    if missing and not has_records:
        name = missing[0]
        advice = hint(name, names)
        if name == wanted.records:
            advice += " It takes serialized records, so put those there, or use TFRecords."
        raise UsageError(
            f"{source} has no column '{name}', which the model reads.{advice} "
            f"Its columns are: {listed(names)}."
        )
    for name, flag in wanted.kept.items():
        if name not in places:
            raise missing_kept(source, name, flag, names)
    return places


def missing_kept(source: str, name: str, flag: str, names: Collection[str]) -> UsageError:
    return UsageError(
        f"{source} has no column '{name}', which {flag} names.{hint(name, names)} "
        f"Its columns are: {listed(names)}."
    )


def hint(name: str, names: Iterable[str]) -> str:
    return suggest(name, names).replace("Did you mean", "Is it")


def listed(names: Collection[str], most: int = 12) -> str:
    shown = ", ".join(f"{name!r:.40}" for name in list(names)[:most])
    if len(names) > most:
        shown += f" and {len(names) - most:,} more"
    return shown
