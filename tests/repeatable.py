"""Fixtures that make runs repeatable, so that tests can compare them with each other and stock."""

import pytest

from estimator_harness.config import seeds

_draw = seeds.draw


@pytest.fixture(scope="session", autouse=True)
def seed_zero():
    """A run that this process begins without a seed gets 0. Other processes still draw one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(seeds, "draw", lambda: 0)
        yield


@pytest.fixture
def drawn_seeds(monkeypatch):
    """Brings back the real draw."""
    monkeypatch.setattr(seeds, "draw", _draw)
