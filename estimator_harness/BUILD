package(default_visibility = ["//:__subpackages__"])

# Each layer, with those that it imports. A test compares this with the code.
LAYERS = {
    "cli": ["config", "distributed", "jobs", "report", "runs", "trial", "tuning"],
    "determined": ["keras", "trial"],
    "testing": ["config", "jobs", "trial"],
    "tuning": ["config", "distributed", "jobs", "runs", "trial"],
    "report": ["config", "runs"],
    "jobs": ["config", "distributed", "loop", "runs", "serving", "training", "trial"],
    "serving": ["loop", "runs", "training", "trial"],
    "keras": ["distributed", "embedding", "graphs", "precision", "runs", "training", "trial"],
    "training": ["config", "distributed", "embedding", "graphs", "loop", "precision", "runs", "trial"],
    "trial": ["config", "distributed", "loop", "runs"],
    "loop": ["config", "distributed", "runs"],
    "embedding": ["distributed", "graphs", "runs"],
    "precision": ["config", "distributed"],
    "distributed": ["config", "graphs"],
    "graphs": [],
    "runs": ["config"],
    "config": [],
}

# What `import estimator_harness` needs.
py_library(
    name = "base",
    srcs = glob(["compat/*.py"]) + [
        "__init__.py",
        "errors.py",
        "logs.py",
        "scratch.py",
        "signals.py",
    ],
    imports = [".."],
)

[
    py_library(
        name = layer,
        srcs = glob([
            layer + ".py",
            layer + "/**/*.py",
        ]),
        data = glob([layer + "/template*/*"]),
        deps = [":base"] + [":" + each for each in imported],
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
    deps = [":estimator_harness"],
)

exports_files(["BUILD"])
