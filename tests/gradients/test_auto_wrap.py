"""With `auto_wrap`, a model that knows nothing of workers ends on two as it does on one."""

import pytest
import support
import unwrapped_models

import estimator_harness as eh

pytestmark = pytest.mark.horovod
WHOLE_BATCHES = "Every worker computes each whole batch"


@pytest.mark.parametrize("kind", [*unwrapped_models.LOSSES, "canned", "canned_v1", "keras"])
def test_two_workers_end_as_one_does(kind, two_workers, tmp_path):
    model = f"{unwrapped_models.__file__}:Unwrapped{'Keras' * (kind == 'keras')}"
    config = {"hyperparameters": {"kind": kind, "global_batch_size": 16}, "max_steps": 12}
    one = eh.train(model, config, run_dir=tmp_path / "one")
    two = two_workers.train(model, {**config, "auto_wrap": True}, tmp_path / "two")

    assert support.largest_difference(one, two.run) < 1e-5
    assert two.run.metrics == pytest.approx(one.metrics, abs=1e-4)
    assert (WHOLE_BATCHES in two.said) == (kind == "across_rows"), two.said
