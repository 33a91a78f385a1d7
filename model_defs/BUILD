load("//bazel:defs.bzl", "estimator_trial_binary", "estimator_trial_test")

[
    estimator_trial_binary(
        name = model.split("/")[0] + "_train",
        srcs = glob([model.replace("model_def.py", "*.py")]),
        model = model,
    )
    for model in glob(["*/model_def.py"])
]

estimator_trial_test(
    name = "digits_test",
    model = "digits/model_def.py",
    at_least = {"accuracy": 0.9},
    steps = 200,
)

estimator_trial_test(
    name = "fashion_mnist_test",
    srcs = glob(["fashion_mnist/*.py"]),
    model = "fashion_mnist/model_def.py",
    at_least = {"accuracy": 0.7},
    steps = 100,
    # It downloads its data, unless Debian's dataset-fashion-mnist is installed.
    tags = ["requires-network"],
)

estimator_trial_test(
    name = "recommender_test",
    model = "recommender/model_def.py",
    at_most = {"rmse": 1.1},
    set = ["workers=1"],
    steps = 100,
)

estimator_trial_test(
    name = "wide_deep_test",
    model = "wide_deep/model_def.py",
    at_least = {"auc": 0.65},
    steps = 100,
)
