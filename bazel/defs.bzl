"""Macros for a model definition's BUILD file. docs/bazel.md describes their arguments."""

_LIBRARY = Label("//estimator_harness")

_LAUNCHER = """\
import json

from estimator_harness.cli import bazel

bazel.run_target(__file__, json.loads(%s))
"""

def _in_runfiles(ctx, file):
    if not file:
        return None
    if file.short_path.startswith("../"):  # Of another repository.
        return file.short_path[len("../"):]
    return ctx.workspace_name + "/" + file.short_path

def _launcher_impl(ctx):
    target = json.decode(ctx.attr.arguments)
    target["launcher"] = _in_runfiles(ctx, ctx.outputs.out)
    target["model"] = _in_runfiles(ctx, ctx.file.model)
    target["config"] = _in_runfiles(ctx, ctx.file.config)

    # Encoded twice, since a JSON string is also a Python one.
    ctx.actions.write(ctx.outputs.out, _LAUNCHER % json.encode(json.encode(target)))

_launcher = rule(
    implementation = _launcher_impl,
    attrs = {
        "arguments": attr.string(),
        "config": attr.label(allow_single_file = True),
        "model": attr.label(allow_single_file = [".py"], mandatory = True),
        "out": attr.output(),
    },
)

def _target(python_rule, arguments, model, config, srcs, deps, data, attributes):
    name = arguments["name"]
    launcher = name + "_launcher.py"
    testonly = attributes.get("testonly", "steps" in arguments)
    _launcher(
        name = name + "_launcher",
        out = launcher,
        arguments = json.encode(arguments),
        config = config,
        model = model,
        testonly = testonly,
    )
    configs = [config] if config else []
    folder, slash, file = model.lstrip(":").rpartition("/")
    if file == "model_def.py" and not model.startswith(("//", "@")):
        beside = [folder + slash + each for each in ("config.yaml", "search.yaml")]
        configs += [each for each in native.glob(beside, allow_empty = True) if each != config]

    # A library of its own, so that `srcs` and `data` may name these files again.
    native.py_library(
        name = name + "_definition",
        srcs = [model],
        data = configs,
        testonly = testonly,
    )
    python_rule(
        name = name,
        main = launcher,
        srcs = [launcher] + srcs,
        data = data,
        deps = [_LIBRARY, name + "_definition"] + deps,
        **dict({"legacy_create_init": False}, **attributes)
    )

def estimator_trial_binary(
        name,
        model = "model_def.py",
        trial = None,
        config = None,
        srcs = [],
        deps = [],
        data = [],
        **attributes):
    """A binary that trains the model, or runs the command that it is given."""
    arguments = {"name": name, "trial": trial}
    _target(native.py_binary, arguments, model, config, srcs, deps, data, attributes)

def estimator_trial_test(
        name,
        model = "model_def.py",
        trial = None,
        config = None,
        steps = 10,
        set = [],
        at_least = {},
        at_most = {},
        srcs = [],
        deps = [],
        data = [],
        **attributes):
    """A test that trains `steps` steps, and holds the last validation to any bounds."""
    for bound in at_least.values() + at_most.values():
        if type(bound) not in ("int", "float"):
            fail("%s: a metric's bound must be a number, but one is %r." % (name, bound))
    arguments = {
        "at_least": at_least,
        "at_most": at_most,
        "name": name,
        "set": set,
        "steps": steps,
        "trial": trial,
    }
    _target(native.py_test, arguments, model, config, srcs, deps, data, attributes)
