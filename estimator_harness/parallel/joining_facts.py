"""What holds for a tensor that may come from any of several places, as in a loop or a list."""

from collections.abc import Sequence

from estimator_harness.parallel.facts import Fact
from estimator_harness.parallel.layouts import Layout, Partial, Rows
from estimator_harness.parallel.sizes import Dims, Size


def join(facts: Sequence[Fact], name: str) -> Fact:
    """Returns what holds for all of `facts`, in a layout to which each can be brought.

    `name` is the prefix of new unknowns.
    """
    containers = [fact.container for fact in facts]
    container = next(filter(None, containers), None)
    if container:
        for other in containers:
            container.unite(other)
    layout = _layout(facts)
    return Fact(
        dims=_common([fact.dims for fact in facts], f"{name}[]"),
        layout=layout,
        elements=None if layout else _common([fact.elements for fact in facts], f"{name}#"),
        container=container,
        is_light=layout is None,
    )


def _common(options: Sequence[Dims | None], name: str) -> Dims | None:
    first = options[0]
    if first is None or any(option is None or len(option) != len(first) for option in options):
        return None
    return tuple(
        size
        if all(option and option[axis] == size for option in options)
        else Size.unknown(f"{name}{axis}")
        for axis, size in enumerate(first)
    )


def _layout(facts: Sequence[Fact]) -> Layout:
    cut = sorted((fact for fact in facts if fact.layout), key=lambda fact: fact.is_light)
    if not cut:
        return None
    leader = cut[0]
    layout = leader.layout
    if isinstance(layout, Partial):
        fits = layout.reduction == "Sum" and all(fact.layout == layout for fact in cut)
        return layout if fits else None
    assert isinstance(layout, Rows) and leader.dims is not None

    def can_be_cut_alike(fact: Fact) -> bool:
        assert leader.dims is not None
        if fact.dims is None or len(fact.dims) != len(leader.dims):
            return False
        return fact.layout == layout or fact.dims[layout.axis] == leader.dims[layout.axis]

    return layout if all(map(can_be_cut_alike, facts)) else None
