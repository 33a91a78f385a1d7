load("//bazel:defs.bzl", "estimator_trial_binary", "estimator_trial_test")

# Each model's test: its steps, its settings, and what they must reach.
TESTS = {
    "digits": dict(
        at_least = {"accuracy": 0.9},
        steps = 200,
    ),
    "fashion_mnist": dict(
        at_least = {"accuracy": 0.7},
        steps = 100,
        # It downloads its data, unless Debian's dataset-fashion-mnist is installed.
        tags = ["requires-network"],
    ),
    "recommender": dict(
        at_most = {"rmse": 1.1},
        set = ["workers=1"],
        steps = 100,
    ),
    "wide_deep": dict(
        at_least = {"auc": 0.65},
        steps = 100,
    ),
}

[
    macro(
        name = name + suffix,
        srcs = glob([name + "/*.py"]),
        model = name + "/model_def.py",
        **arguments
    )
    for name, test in TESTS.items()
    for macro, suffix, arguments in [
        (estimator_trial_binary, "_train", {}),
        (estimator_trial_test, "_test", test),
    ]
]
