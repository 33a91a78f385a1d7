load("@harness//bazel:defs.bzl", "estimator_trial_binary", "estimator_trial_test")

# A generated file lands beside the model, in the runfiles.
genrule(
    name = "points",
    outs = ["points.csv"],
    cmd = "for x in $$(seq -50 49); do echo $$x,$$((3 * x + 100)); done > $@",
)

py_library(
    name = "reading",
    srcs = ["reading.py"],
    data = [":points"],
)

estimator_trial_binary(
    name = "line",
    deps = [":reading"],
)

estimator_trial_test(
    name = "line_test",
    at_most = {"average_loss": 0.01},
    steps = 300,
    deps = [":reading"],
)
