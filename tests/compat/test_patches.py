"""The table of patches: nothing goes around it, its order holds, and its targets exist."""

import ast
import contextlib
import dataclasses
import itertools
import os
import re
import sys
import types

import pytest
import tensorflow as tf
from models import trial_of
from support import ROOT, command
from tensorflow.python.autograph.utils import ag_logging
from tensorflow.python.data.ops import cache_op
from tensorflow.python.framework import random_seed

import estimator_harness as eh
from estimator_harness.compat.patches import checking, file_events, patching, script_calls, table

PACKAGE = ROOT / "estimator_harness"
# These copy or restore the data in a user's objects.
DATA_MODULES = re.compile(
    r"objects/.*|.*/(copying|format_1_pickles|hook_state|slot_size|user_flags)\.py"
)
OWN_OBJECTS = (
    # Views and stand-ins for modules.
    *("vars(view)", "vars(bases)", "vars(module).update({name: value"),
    *("module.init_run_config", "module.should_run_distribute_coordinator", "module.__getattr__"),
    # Callbacks and settings of our own classes.
    *("journal.provisional", "fence.release", "self._setup.calls."),
    # A new error, and notes under names of our own.
    *("vars(both)", "trial.__context", "setattr(graph, _ATTRIBUTE"),
    "setattr(tf.compat.v1.get_default_graph(), _ATTRIBUTE",
)
# What a package means to be set.
SETTINGS = ("sys.stdout", "sys.stderr", "sys.argv", "warnings.showwarning", "mpi4py.rc.finalize")


def root_of(node):
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return getattr(node, "id", None)


def is_namespace(node):
    """Whether it is `vars(x)` or `x.__dict__`, of anything but `self`."""
    return bool(re.fullmatch(r"vars\((?!self\)).+\)|(?!self\.).+\.__dict__", ast.unparse(node)))


def patches_in(source):
    """The statements and calls that may change code that is not ours."""
    nodes = list(ast.walk(ast.parse(source)))
    functions = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    imported = {
        (alias.asname or alias.name).partition(".")[0]
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
        if not ast.unparse(node).startswith("from estimator_harness")
    }

    def is_patching_call(node):
        name = ast.unparse(node.func)
        arguments = [ast.unparse(argument) for argument in node.args]
        if re.fullmatch(r"(.+\.__)?(set|del)attr(__)?", name):
            return name != "super().__setattr__" and arguments[:1] != ["self"]
        if isinstance(node.func, ast.Attribute) and is_namespace(node.func.value):
            return node.func.attr in ("update", "setdefault", "pop")
        is_tool = re.match(r"wrapt\.(wrap|patch|apply|transient)|.*\bmock\.patch", name)
        return bool(is_tool or {"setattr", "delattr"} & set(arguments))

    def is_patched(target, value):
        if isinstance(target, ast.Tuple):
            return any(is_patched(element, None) for element in target.elts)
        if isinstance(target, ast.Subscript):
            return is_namespace(target.value)
        if not isinstance(target, ast.Attribute) or ast.unparse(target.value) == "self":
            return False
        is_code = isinstance(value, ast.Lambda) or getattr(value, "id", None) in functions
        is_code |= isinstance(value, ast.Call) and bool(
            re.search("partial|Wrapper", ast.unparse(value.func))
        )
        return is_code or target.attr.startswith("_") or root_of(target) in imported

    for node in nodes:
        if isinstance(node, ast.Call) and is_patching_call(node):
            yield ast.unparse(node)
        elif isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Delete):
            targets = getattr(node, "targets", None) or [node.target]
            if any(is_patched(target, getattr(node, "value", None)) for target in targets):
                yield ast.unparse(node)


@pytest.mark.any_stack
@pytest.mark.parametrize(
    "source",
    [
        "setattr(cls, 'run', run)",
        "stack.callback(setattr, cls, 'run', run)",
        "object.__setattr__(optimizer, '__class__', kind)",
        "variable.__class__, count = kind, 0",
        "wrapt.wrap_function_wrapper(module, 'run', run)",
        "vars(module).update(run=run)",
        "module.__dict__['run'] = run",
        "import os\nos.stat = other",
        "session.close = lambda: None",
        "def close(): ...\nsession.close = close",
        "del graph._field",
    ],
)
def test_the_search_knows_each_way_to_patch(source):
    assert len(list(patches_in(source))) == 1


@pytest.mark.any_stack
def test_no_code_patches_by_hand():
    sources = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    found = [
        f"{name}: {code}"
        for name, path in sorted(sources.items())
        if not name.startswith(("compat/patches/patching.py", "compat/tf1/"))
        and not DATA_MODULES.fullmatch(name)
        for code in patches_in(path.read_text())
        if not code.startswith((*OWN_OBJECTS, *SETTINGS))
    ]
    assert not found, "\n".join(found)


@pytest.mark.any_stack
def test_an_unlisted_patch_is_refused():
    stock = os.getcwd
    stranger = dataclasses.replace(table.SCRIPT_EXIT, targets={"os": "getcwd"})
    for block in (
        patching.overriding(os, getcwd=str),
        patching.overriding(types.SimpleNamespace(), _call_model_fn=str),
        patching.overriding(random_seed, get_seed=str),  # It would have no place in the order.
        patching.wrapping(stranger, str),
        patching.wrapping(table.SCRIPT_EXIT, {"_exit": str, "getcwd": str}),
    ):
        with pytest.raises(LookupError), block:
            pass
    with pytest.raises(LookupError, match="lifetime"):
        patching.override(cache_op, _cache=str)
    assert os.getcwd is stock


def test_a_patch_on_one_object_leaves_the_others_alone_and_is_undone():
    graph, other = tf.Graph(), tf.Graph()
    with patching.overriding(graph, as_graph_element=lambda name: name):
        assert graph.as_graph_element("x:0") == "x:0"
        with pytest.raises(KeyError):
            other.as_graph_element("x:0")
    with pytest.raises(KeyError):
        graph.as_graph_element("x:0")


def noting(name, calls):
    def wrap(stock):
        return lambda *args: calls.append(name) or stock(*args)

    return wrap


@pytest.mark.any_stack
@pytest.mark.parametrize("order", itertools.permutations(["script", "run", "marks"]))
def test_a_shared_target_has_the_tables_order_however_its_owners_come_and_go(order):
    rows = {"marks": table.UNSEEDED_OPS, "run": table.SECRET_SEEDS, "script": table.SCRIPT_CALLS}
    stock, calls, blocks = random_seed.get_seed, [], {}
    for name in order:
        blocks[name] = contextlib.ExitStack()
        blocks[name].enter_context(patching.wrapping(rows[name], noting(name, calls)))
    seen, expected = [], []
    for name in order:  # The first to come is the first to go.
        calls.clear()
        random_seed.get_seed(1)
        seen.append(list(calls))
        expected.append([row for row in rows if row in blocks])
        blocks.pop(name).close()
    assert seen == expected and random_seed.get_seed is stock


@pytest.mark.any_stack
def test_autograph_has_no_warning_for_a_wrapper(monkeypatch):
    doubling = patching.around(lambda stock, _, args, kwargs: 2 * stock(*args, **kwargs))
    function, warnings = doubling(lambda x: x + 1), []
    holder = type("Holder", (), {"method": doubling(lambda self, x: x + 2)})()
    monkeypatch.setattr(ag_logging, "warning", lambda *args: warnings.append(args))

    @tf.function
    def both(x):
        return function(x) + holder.method(x)

    assert both(tf.constant(1)) == 10 and not warnings


def test_a_users_patch_over_ours_stays_in_force():
    stock, calls = random_seed.get_seed, []
    with patching.wrapping(table.SECRET_SEEDS, noting("run", calls)):
        users = random_seed.get_seed = noting("user", calls)(random_seed.get_seed)
        with patching.wrapping(table.UNSEEDED_OPS, noting("marks", calls)):
            random_seed.get_seed(1)
        assert random_seed.get_seed is users
    assert calls == ["marks", "user", "run"] and random_seed.get_seed is stock


@pytest.mark.any_stack
def test_a_module_is_wrapped_as_it_loads_unless_the_owner_has_ended(tmp_path, monkeypatch):
    names = "loaded_during", "loaded_after"
    for name in names:
        (tmp_path / f"{name}.py").write_text("value = 1")
    row = table.Patch("a test", table.BLOCK, dict.fromkeys(names, "value"))
    monkeypatch.setattr(table, "PATCHES", (*table.PATCHES, row))
    monkeypatch.syspath_prepend(tmp_path)
    with patching.wrapping(row, lambda value: value + 1):
        assert "loaded_during" not in sys.modules
        during = __import__("loaded_during")
        assert during.value == 2
    assert (during.value, __import__("loaded_after").value) == (1, 1)


def test_a_run_and_a_script_undo_their_patches(run_dir):
    def current():
        scoped = (row for row in table.PATCHES if row.lifetime is table.BLOCK)
        targets = (x for row in scoped if not row.on_objects for x in patching.targets_of(row))
        return {target: vars(target.holder()).get(target.attribute) for target in targets}

    def changed():
        return {target.name for target, value in current().items() if value is not before[target]}

    assert list(checking.missing_targets()) == []  # This also imports the targets' modules.
    before = current()
    observer = types.SimpleNamespace(on_access=lambda *_: None)
    with script_calls.intercepted_by(None), file_events.observed_by(observer):
        assert {"Estimator.train", "Saver.save", "stat"} <= changed()
    eh.train(trial_of(), {"max_steps": 2, "auto_wrap": True}, run_dir=run_dir)
    assert changed() == set()


def test_a_missing_function_class_or_field_is_named(monkeypatch):
    row = table.Patch(
        "a test",
        table.OBJECT,
        {"tensorflow:Graph": "_attr_scope_map _gone", "tensorflow:Gone": "run", "gone": "run"},
        on_objects=True,
    )
    monkeypatch.setattr(table, "PATCHES", (table.FILE_CACHES, row))
    monkeypatch.delattr(cache_op, "_cache")
    assert [sentence.split()[0] for sentence in checking.missing_targets()] == [
        "tensorflow.python.data.ops.cache_op._cache",
        *("tensorflow.Graph._gone", "tensorflow.Gone.run", "gone.run"),
    ]


@pytest.mark.usefixtures("fresh_processes")
def test_doctor_reports_a_missing_target(tmp_path, monkeypatch, capsys):
    (tmp_path / "sitecustomize.py").write_text(
        "import wrapt\n"
        f"wrapt.register_post_import_hook(lambda m: delattr(m, '_cache'), {cache_op.__name__!r})"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    monkeypatch.setattr("estimator_harness.commands.doctor._add_engines", lambda found: None)
    assert command("doctor") == 0
    shown = "".join(capsys.readouterr())
    assert "cache_op._cache is missing. It is needed for an input's file caches" in shown
    assert shown.count("is missing") == 1
