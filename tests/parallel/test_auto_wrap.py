"""With `auto_wrap`, a model that knows nothing of workers ends on two as it does on one."""

import numpy as np
import pytest
import support
import unwrapped_models

import estimator_harness as eh

KINDS = [*unwrapped_models.LOSSES, "canned", "canned_v1", "keras"]


@pytest.mark.parametrize(
    ("kind", "is_fixed"),
    [*((each, False) for each in KINDS), ("noisy", True), ("across_rows", True)],
)
@pytest.mark.slow_unless_local
def test_two_workers_end_as_one_does(kind, is_fixed, two_workers, tmp_path):
    model = f"{unwrapped_models.__file__}:Unwrapped{'Keras' * (kind == 'keras')}"
    hyperparameters = {"kind": kind, "is_fixed": is_fixed, "global_batch_size": 16}
    config = {"hyperparameters": hyperparameters, "max_steps": 12}
    one = eh.train(model, config, run_dir=tmp_path / "one")
    two = two_workers.train(model, {**config, "auto_wrap": True}, tmp_path / "two")

    expected = support.weights(one)
    for name, value in support.weights(two.run).items():  # Ftrl's sums are too large for 1e-5.
        np.testing.assert_allclose(value, expected[name], rtol=5e-7, atol=1e-5, err_msg=name)
    assert two.run.metrics == pytest.approx(one.metrics, abs=1e-4)
    assert "whole batch" not in two.said, two.said
    assert "training never runs" not in two.said
