"""Imports point one way, Bazel's libraries mirror them, and nothing is public by accident."""

import ast
import collections
import re

from support import ROOT, first_cells

import estimator_harness as eh

PACKAGE = ROOT / "estimator_harness"
BASE = {"compat", "errors", "logs", "scratch", "signals"}

PUBLIC = {
    eh: """EstimatorTrial HarnessError InvalidHP KerasTrial MetricReducer Run RunError RunHook
        TrialContext UsageError determined embedding keras load_run main precision search testing
        train""",
    eh.determined: "InvalidHP TrialContext estimator keras",
    eh.determined.estimator: """EstimatorTrial EstimatorTrialContext MetricReducer RunHook
        ServingInputReceiverFn""",
    eh.determined.keras: "InputData TFKerasTensorBoard TFKerasTrial TFKerasTrialContext callbacks",
    eh.determined.keras.callbacks: "TensorBoard",
    eh.embedding: """DynamicEmbedding EmbeddingVariable LazyAdam LazyAdamOptimizer
        OptimizerScope ShardedEmbedding embedding_column read_table
        split_embedding_variable_from_others""",
    eh.keras: "load_weights to_estimator",
    eh.precision: "configure_optimizer set_mixed_precision_policy",
    eh.testing: "TrialCheck check_trial",
}


def imported_layers():
    found = collections.defaultdict(set)
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())) if layer[0] != "_" else ():
            if isinstance(node, ast.ImportFrom | ast.Import):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [f"{prefix}{alias.name}".split(".") for alias in node.names]
                found[layer] |= {each[1] for each in names if each[0] == PACKAGE.name} - {layer}
    return found


def test_imports_point_down_the_layers():
    rows = [each for each in first_cells("architecture.md") if re.fullmatch(r"\w+", each[0])]
    depth = {name: index for index, names in enumerate(rows) for name in names}
    for layer, imported in imported_layers().items():
        assert [name for name in imported if depth[name] <= depth[layer]] == [], layer


def test_bazels_libraries_mirror_the_imports():
    declared = ast.literal_eval(
        re.search(r"(?ms)^LAYERS = (.*?^})", (PACKAGE / "BUILD").read_text())[1]
    )
    assert declared == {
        layer: sorted(imported - BASE)
        for layer, imported in imported_layers().items()
        if layer not in BASE
    }


def test_the_public_names_are_those_promised_and_documented():
    """A name here must keep working in every later release. Add one on purpose; remove none."""
    manual = " ".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    for module, names in PUBLIC.items():
        assert sorted(module.__all__) == sorted(names.split())
        assert all(hasattr(module, name) for name in module.__all__)
    methods = [name for name in dir(eh.TrialContext) if not name.startswith("_")]
    names = [*methods, *" ".join(PUBLIC.values()).split()]
    assert [name for name in names if not re.search(rf"[`. ]{name}\b", manual)] == []
