# Each layer, with those that it imports. A test compares this with the code.
LAYERS = {
    "cli": ["api", "commands", "config", "loading", "loop", "report", "scripts", "storage", "trials"],
    "testing": ["commands", "config", "loading", "trials"],
    "commands": ["api", "cluster", "comparing", "config", "estimator", "loading", "loop", "report", "runs", "scoring", "serving", "storage", "trials", "tuning"],
    "scripts": ["api", "cluster", "config", "estimator", "gradients", "graphs", "kernels", "loading", "loop", "objects", "parallel", "runs", "storage"],
    "tuning": ["cluster", "config", "loading", "runs", "storage", "trials"],
    "report": ["config", "storage"],
    "scoring": ["serving"],
    "comparing": ["serving", "storage"],
    "serving": ["graphs", "kernels", "storage"],
    "determined": ["api", "keras"],
    "trials": ["api", "carrying", "cluster", "config", "embedding", "estimator", "gradients", "graphs", "loading", "loop", "precision", "runs", "storage"],
    "runs": ["cluster", "config", "loading", "storage"],
    "keras": ["api", "embedding", "estimator", "gradients", "graphs", "precision", "storage"],
    "estimator": ["api", "carrying", "cluster", "config", "embedding", "gradients", "graphs", "kernels", "loading", "loop", "objects", "parallel", "precision", "storage"],
    "carrying": ["graphs", "storage"],
    "loading": ["api"],
    "api": ["cluster", "config", "gradients", "loop"],
    "embedding": ["cluster", "gradients", "graphs", "parallel", "storage"],
    "precision": ["config", "gradients"],
    "gradients": ["cluster", "graphs"],
    "parallel": ["cluster", "graphs"],
    "storage": ["cluster", "config", "graphs", "loop"],
    "loop": ["cluster", "config"],
    "cluster": ["config", "graphs"],
    "kernels": ["cluster", "graphs"],
    "graphs": [],
    "objects": [],
    "config": [],
}

# What `import estimator_harness` needs.
py_library(
    name = "base",
    srcs = glob(["compat/**/*.py"]) + [
        "__init__.py",
        "errors.py",
        "log_handlers.py",
        "logs.py",
        "scratch.py",
        "signals.py",
        "streams.py",
    ],
    imports = [".."],
)

# A rule for C++ would fail on a machine with no compiler. This one then leaves the file empty, and
# TensorFlow's kernels run.
genrule(
    name = "native_kernels",
    srcs = glob(["kernels/native/*"]),
    outs = ["kernels/_native.abi3.so"],
    cmd = """
        flags=$(location kernels/native/compile_flags.txt)
        $${CXX:-c++} @$$flags -fPIC -shared -pthread $$(dirname $$flags)/*.cc -o $@ -ldl || : >$@
    """,
)

[
    py_library(
        name = layer,
        srcs = glob(
            [
                layer + ".py",
                layer + "/**/*.py",
            ],
            allow_empty = True,
        ),
        data = glob(
            [layer + "/template*/*"],
            allow_empty = True,
        ) + ([":native_kernels"] if layer == "kernels" else []),
        deps = [":base"] + [":" + name for name in imported],
    )
    for layer, imported in LAYERS.items()
]

py_library(
    name = "estimator_harness",
    srcs = ["__main__.py"],
    visibility = ["//visibility:public"],
    deps = [":" + layer for layer in LAYERS],
)

py_binary(
    name = "command",
    srcs = ["cli/bazel.py"],
    legacy_create_init = False,
    main = "cli/bazel.py",
    visibility = ["//:__pkg__"],
    deps = [":estimator_harness"],
)

exports_files(
    ["BUILD"],
    visibility = ["//tests:__pkg__"],
)
