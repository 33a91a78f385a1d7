"""docs/python.md has the names and the signatures of the code.

A name in a table's first column starts with `eh.`, or is a member of the class in the heading.
"""

import dataclasses
import functools
import inspect
import re

import pytest
from support import ROOT

import estimator_harness as eh
from estimator_harness.api.distributed import Distributed

pytestmark = pytest.mark.any_stack


def find(name):
    if name == "context.distributed":
        return Distributed
    return functools.reduce(getattr, name.split(".")[1:], eh)


def documented():
    """Maps each full name to its parameters in parentheses, or to "" if it has none."""
    found, heading = {}, None
    for line in (ROOT / "docs/python.md").read_text().splitlines():
        if match := re.fullmatch(r"### `(.*)`", line):
            heading = match[1]
            found[heading] = ""
        elif line.startswith("| `"):
            for name, parameters in re.findall(r"`([\w.]+)(\(.*?\))?`", line.split("|")[1]):
                found[name if name.startswith("eh.") else f"{heading}.{name}"] = parameters
    return found


def members_of(cls):
    """Its own public names, without those of its base classes."""
    names = set(vars(cls))
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)} & cls.__annotations__.keys()
    return {name for name in names if not name.startswith("_")}


def parameters_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in parameters if each.name != "self"]


def test_it_lists_the_public_names_and_no_others():
    public = set()
    for name in set(eh.__all__) - {"determined"}:
        value = getattr(eh, name)
        if inspect.ismodule(value):
            public |= {f"eh.{name}.{member}" for member in value.__all__}
        else:
            public.add(f"eh.{name}")
    classes = ["EstimatorTrial", "KerasTrial", "MetricReducer", "Run", "RunHook", "TrialContext"]
    for name in [*(f"eh.{each}" for each in classes), "eh.testing.TrialCheck"]:
        public |= {f"{name}.{member}" for member in members_of(find(name))}
    public -= {f"eh.KerasTrial.{member}" for member in members_of(eh.EstimatorTrial)}
    # Its getters are Determined's spellings, which docs/determined.md lists.
    members = {name for name in members_of(Distributed) if not name.startswith("get_")}
    public |= {"context.distributed", *(f"context.distributed.{name}" for name in members)}
    assert set(documented()) == public


def test_it_gives_the_signatures():
    for name, parameters in documented().items():
        owner, _, member = name.rpartition(".")
        value = getattr(find(owner), member, None)  # A dataclass has no attribute for a field.
        if parameters:
            as_documented = eval(f"lambda {parameters[1:-1]}: None")
            assert parameters_of(as_documented) == parameters_of(value), name
        else:
            assert not inspect.isfunction(value), f"{name} lacks its parameters"
