"""Ranges, and how trials share the machine. Needs no TensorFlow."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import estimator_harness as eh
from estimator_harness.cluster import environment
from estimator_harness.config import ranges, sources
from estimator_harness.tuning import shares

RATE = {"type": "log", "min": 1e-4, "max": 0.1}


def only(fields):
    (found,) = ranges.find({"x": fields})
    return found


@given(st.floats(1e-6, 1e3), st.floats(1.01, 1e3), st.integers(2, 9))
def test_a_grid_is_spread_as_numpy_spreads_it(low, factor, count):
    for kind, spread in (("float", np.linspace), ("log", np.geomspace)):
        points = only({"type": kind, "min": low, "max": low * factor}).points(count)
        np.testing.assert_allclose(points, spread(low, low * factor, count), rtol=1e-10)


@given(st.integers(-50, 50), st.integers(0, 30), st.none() | st.integers(2, 40))
def test_an_int_grid_has_both_ends_and_no_point_twice(low, width, count):
    found = only({"type": "int", "min": low, "max": low + width, "count": count})
    points = found.points(found.grid_size)
    assert (points[0], points[-1]) == (low, low + width)
    assert len(set(points)) == len(points) == min(count or width + 1, width + 1)


def test_ranges_nest_in_mappings_and_lists():
    given = {"optimizer": {"type": "adam", "rate": RATE}, "units": [8, RATE], "plain": {"min": 1}}
    assert ranges.names(given) == ["optimizer.rate", "units.1"]
    assert ranges.pin(given, {"optimizer.rate": 0.5, "units.1": 4}) == {
        "optimizer": {"type": "adam", "rate": 0.5},
        "units": [8, 4],
        "plain": {"min": 1},
    }


@pytest.mark.parametrize(
    ("later", "result"),
    [
        (0.5, 0.5),
        ({"max": 1}, {**RATE, "max": 1}),
        ({"type": "categorical", "values": [1]},) * 2,
        ({"schedule": "cosine"},) * 2,
        ({"type": "adam"},) * 2,
    ],
)
def test_a_later_source_pins_narrows_or_replaces_a_range(later, result):
    config = sources.resolve([{"hyperparameters": {"x": each}} for each in (RATE, later)])
    assert config.hyperparameters == {"x": result}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"type": "log", "min": -4, "max": -1}, "needs a min above 0"),
        ({"type": "log", "minval": -4, "maxval": -1}, "can't have the key 'm..val'. Did you mean"),
        ({"type": "double", "min": 0, "max": 1}, "use one of int, float"),
        ({"type": "Categorical", "values": [1, 2]}, "use one of int, float"),
        ({"type": "choice", "values": [1, 2]}, "use one of int, float"),
        ({"type": "int", "min": 0.5, "max": 2}, "whole numbers"),
        ({"type": "int", "min": 3, "max": 2}, "above its max"),
        ({"type": "float", "min": 0}, "needs `max`"),
        ({"type": "float", "min": 0, "max": float("inf")}, "finite numbers"),
        ({"type": "float", "min": 0, "max": 1, "count": 0}, "as its `count`"),
        ({"type": "categorical", "values": []}, "needs a list"),
        ({"type": "float", "min": 0, "max": 1}, "needs a `count`"),
        ({"type": "int", "min": 0, "max": 10**12}, "the limit is 100,000"),
    ],
)
def test_a_bad_range_is_named(fields, message):
    with pytest.raises(eh.UsageError, match=message):
        ranges.grid_size([only(fields)])


def test_a_range_in_a_list_is_pinned_by_its_place_and_data_has_none():
    given = {"hyperparameters": {"units": [RATE, RATE], 1: RATE}, "data": {"column": RATE}}
    later = ["hyperparameters.units.0=8", "hyperparameters.1=2", "data.column.name=x"]
    config = sources.resolve([given, *map(sources.parse_assignment, later)])
    assert config.hyperparameters == {"units": [8, RATE], 1: 2}
    assert config.data == {"column": {**RATE, "name": "x"}}


def divided(parallel, **config):
    return shares.divide(sources.resolve([{"search": {"parallel": parallel}, **config}]))


def test_trials_share_cores_gpus_and_hosts(monkeypatch):
    monkeypatch.setattr(environment, "core_count", lambda: 16)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert [each.threads for each in divided(1)] == [None]
    assert [each.threads for each in divided(2, workers=2)] == [4, 4]
    assert [each.variables["CUDA_VISIBLE_DEVICES"] for each in divided(2)] == ["4,5", "6,7"]
    assert [each.hosts for each in divided(2, workers=2, hosts="a:3,b:1")] == ["a:2", "a:1,b:1"]
    with pytest.raises(eh.UsageError, match="need 8 places"):
        divided(2, hosts="a:4")
