"""Drawn models end on two and three workers as they do in stock TensorFlow.

`DRAWS=300 make test-slow TESTS=tests/parallel/test_drawn_models.py` tries more of them.
"""

import os

import grammar
import numpy as np
import pytest
import support
import tensorflow as tf
import threads
from architectures import records, training
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

from estimator_harness.errors import UsageError

_blocks = st.lists(st.sampled_from(sorted(grammar.BLOCKS)), min_size=2, max_size=5)
_losses = st.sampled_from(sorted(grammar.LOSSES))


@pytest.mark.parametrize(
    "count", [6, pytest.param(int(os.environ.get("DRAWS", 60)), marks=pytest.mark.slow)]
)
def test_on_threads(count):
    @settings(max_examples=count, phases=[Phase.generate])
    @given(_blocks, _losses, st.sampled_from(threads.WAYS), st.integers(2, 3), *[st.booleans()] * 2)
    def check(blocks, loss, way, size, is_fixed, is_v1):
        model = training(grammar.loss_of(blocks, loss))
        try:
            step = threads.compare(model, records, way, size=size, is_fixed=is_fixed, is_v1=is_v1)
        except UsageError as refusal:
            assert way == "accumulated" and "passes" in str(refusal)
            assume(False)
        # So the rules were right, and not only the check.
        assert step.is_split or (is_v1 and {"scanned", "batch_norm"} <= set(blocks))

    check()


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.slow_unless_local
def test_real_workers_against_stock_estimator(size, engine, pool_of, tmp_path_factory):
    @settings(max_examples=2, phases=[Phase.generate])
    @given(_blocks, _losses, st.booleans())
    def check(blocks, loss, auto_wrap):
        folder = tmp_path_factory.mktemp("drawn")
        params = {"blocks": blocks, "loss": loss, "global_batch_size": 12}
        config = {"hyperparameters": params, "max_steps": 4, "auto_wrap": auto_wrap, "seed": 3}
        outcome = pool_of(engine, size).train(f"{grammar.__file__}:Drawn", config, folder / "run")
        seeded = tf.estimator.RunConfig(tf_random_seed=3)
        stock = tf.estimator.Estimator(grammar.model_fn, folder / "stock", seeded, params)
        stock.train(lambda: records().repeat().batch(12), steps=4)
        for name, found in support.weights(outcome.run).items():
            expected = stock.get_variable_value(name)
            allowed = 1e-5 * max(1, np.abs(expected).max())
            np.testing.assert_allclose(found, expected, rtol=0, atol=allowed, err_msg=name)
        expected = stock.evaluate(lambda: records().batch(12))["loss"]
        assert outcome.run.metrics["loss"] == pytest.approx(expected, rel=1e-5)
        assert "whole batch" not in outcome.said

    check()
