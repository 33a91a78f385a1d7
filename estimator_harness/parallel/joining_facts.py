"""What holds for a tensor that may come from any of several places, as in a loop or a list."""

from collections.abc import Sequence

from estimator_harness.parallel.facts import Fact
from estimator_harness.parallel.layouts import Layout, Partial, Rows
from estimator_harness.parallel.sizes import Dims, Size


def join(facts: Sequence[Fact], name: str) -> Fact:
    """The layout is one to which each of them can be brought. `name` is for new unknowns."""
    containers = [each.container for each in facts]
    container = next(filter(None, containers), None)
    for other in containers if container else ():
        container.unite(other)  # type: ignore[union-attr]
    layout = _layout(facts)
    return Fact(
        dims=_common([each.dims for each in facts], f"{name}[]"),
        layout=layout,
        elements=None if layout else _common([each.elements for each in facts], f"{name}#"),
        container=container,
        is_light=layout is None,
    )


def _common(options: Sequence[Dims | None], name: str) -> Dims | None:
    first = options[0]
    if first is None or any(each is None or len(each) != len(first) for each in options):
        return None
    return tuple(
        size if all(each and each[at] == size for each in options) else Size.unknown(f"{name}{at}")
        for at, size in enumerate(first)
    )


def _layout(facts: Sequence[Fact]) -> Layout:
    cut = sorted((each for each in facts if each.layout), key=lambda each: each.is_light)
    if not cut:
        return None
    leader = cut[0]
    layout = leader.layout
    if isinstance(layout, Partial):
        fits = layout.reduction == "Sum" and all(each.layout == layout for each in cut)
        return layout if fits else None
    assert isinstance(layout, Rows) and leader.dims is not None

    def can_be_cut_alike(fact: Fact) -> bool:
        assert leader.dims is not None
        if fact.dims is None or len(fact.dims) != len(leader.dims):
            return False
        return fact.layout == layout or fact.dims[layout.axis] == leader.dims[layout.axis]

    return layout if all(map(can_be_cut_alike, facts)) else None
