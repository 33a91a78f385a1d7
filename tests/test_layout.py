"""Imports point one way, Bazel's libraries mirror them, and nothing is public by accident."""

import ast
import collections
import re
import sys

from support import ROOT, first_cells, run_process

import estimator_harness as eh

PACKAGE = ROOT / "estimator_harness"
BASE = {"compat", "errors", "log_handlers", "logs", "scratch", "signals", "streams"}

PUBLIC = {
    eh: """EstimatorTrial HarnessError InvalidHP KerasTrial MetricReducer Run RunError RunHook
        TrialContext UsageError determined embedding enable_tf1 keras load_run main precision
        search testing train""",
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


def modules():
    for path in sorted(PACKAGE.rglob("*.py")):
        yield path.relative_to(PACKAGE).as_posix(), ast.parse(path.read_text())


def imports_of(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom | ast.Import):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


FILE_CALL = re.compile(
    r"open|(shutil|tf\.io\.gfile)\.(?!which)\w+|np\.(load|save)|tf\.io\.TFRecordWriter"
    r"|os\.(open|listdir|scandir|makedirs|remove|link|path\.(exists|isdir|isfile))"
    r"|.*\.((read|write)_(text|bytes)|mkdir|unlink|touch|r?glob|iterdir|is_dir|is_file)"
    r"|.*(path|file|folder|log)\.(open|exists|rename)"
)
# These handle the user's files, or the process's own.
OTHER_FILES = (
    *("cli/", "compat/", "config/", "loading/", "logs.py", "scratch.py", "signals.py"),
    "streams.py",
    *(
        "cluster/launch/channel.py",
        "cluster/launch/pipe.py",
        "cluster/engines/horovod_build.py",
        "tuning/slot_main.py",
    ),
    *(
        "scripts/reuse/causes.py",
        "scripts/script.py",
        "scripts/replay/file_watch.py",
        "scripts/replay/identity.py",
        "scripts/replay/results.py",
        "scripts/write_guard.py",
        "commands/init.py",
        "commands/predict.py",
        "serving/readers/files.py",
    ),
    *("trials/config_warnings.py", "trials/request.py"),
    *("estimator/input/file_cache.py", "estimator/input/input_fns.py", "trials/rebuild.py"),
    *("estimator/checkpointing/warm_start.py", "estimator/distribution.py"),
    *("carrying/layouts.py", "estimator/input/damage.py"),
)


def test_only_storage_touches_a_runs_files():
    found = [
        f"{name}: {ast.unparse(node)}"
        for name, tree in modules()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
        and FILE_CALL.fullmatch(ast.unparse(node.func))
        and not name.startswith(("storage/", *OTHER_FILES))
    ]
    assert found == []


def test_only_storage_knows_a_store():
    found = [
        f"{name}: {imported}"
        for name, tree in modules()
        for imported in imports_of(tree)
        if re.match(r"estimator_harness\.storage\.(bucket|disk)\b", imported)
        and not name.startswith("storage/")
    ]
    assert found == []


def test_only_cluster_knows_an_engine():
    found = [
        f"{name}: {imported}"
        for name, tree in modules()
        for imported in imports_of(tree)
        if re.search("horovod|mpi4py", imported.replace("install_horovod", ""), re.IGNORECASE)
        and not name.startswith(("cluster/", "commands/install_horovod.py"))
    ]
    assert found == []


def test_only_compat_uses_private_names_of_other_packages():
    # The first is a namedtuple's.
    ours = {"_replace", "_process_settings", "_setup", "_model", "_remove_leftovers"}
    found = []
    for name, tree in (each for each in modules() if not each[0].startswith("compat/")):
        found += [
            f"{name}: {imported}"
            for imported in imports_of(tree)
            if re.match(r"(tensorflow|tensorflow_estimator|tf_keras|keras)\.", imported)
        ]
        found += [
            f"{name}: {ast.unparse(node)}"
            for node in ast.walk(tree)
            if isinstance(node, ast.Attribute)
            and re.match("_[a-z]", node.attr)
            and node.attr not in ours
            and ast.unparse(node.value) not in ("self", "super()", "os")
        ]
    assert found == []


def test_the_loop_runs_without_tensorflow():
    program = "import sys, estimator_harness.loop.controller; sys.exit('tensorflow' in sys.modules)"
    assert run_process(sys.executable, "-c", program).returncode == 0


def test_the_public_names_are_those_promised_and_documented():
    """A name here must keep working in every later release. Add one on purpose; remove none."""
    manual = " ".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    for module, names in PUBLIC.items():
        assert sorted(module.__all__) == sorted(names.split())
        assert all(hasattr(module, name) for name in module.__all__)
    methods = [name for name in dir(eh.TrialContext) if not name.startswith("_")]
    names = [*methods, *" ".join(PUBLIC.values()).split()]
    assert [name for name in names if not re.search(rf"[`. ]{name}\b", manual)] == []
