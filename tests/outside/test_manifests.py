import json

from support import ROOT

from estimator_harness.config import sources, text
from estimator_harness.trials.request import TrialRequest


def test_the_tfjobs_command_fits_its_replicas(monkeypatch):
    manifest = text.read_file(ROOT / "examples/clusters/tfjob.yaml")
    ((kind, replicas),) = manifest["spec"]["tfReplicaSpecs"].items()
    _, _, model, _, *flags = replicas["template"]["spec"]["containers"][0]["command"]
    cluster = {kind.lower(): [f"pod-{n}:2222" for n in range(replicas["replicas"])]}
    task = {"type": kind.lower(), "index": 0}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": task}))
    given = [sources.parse_assignment(each.removeprefix("--set=")) for each in flags]
    assert TrialRequest.resolve(model, given, "run").config.per_slot_batch_size() == 128
