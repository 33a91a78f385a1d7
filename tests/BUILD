py_library(
    name = "support",
    testonly = True,
    srcs = glob(
        [
            "*.py",
            "kernels/*.py",
            "parallel/*.py",
            "scripts/*.py",
        ],
        exclude = ["**/test_*.py"],
    ),
    data = glob([
        "compat/probes/**/*.py",
        "compat/tf1/checks/*",
        "find_minio",
        "find_mpi",
        "find_tensorflow",
        "released/**",
    ]) + [
        "//:docs",
        "//estimator_harness:BUILD",
    ],
    deps = ["//estimator_harness"],
)

# Those in outside/ run Bazel and pip on a copy of the checkout, so `make test` alone has them.
# The real clusters need root.
[
    py_test(
        name = file.rpartition("/")[2].removesuffix(".py"),
        size = "large",
        srcs = [
            "bazel_main.py",
            file,
        ],
        args = ["tests/" + file],
        legacy_create_init = False,
        main = "bazel_main.py",
        deps = [":support"],
    )
    for file in glob(
        ["**/test_*.py"],
        exclude = [
            "cluster/test_eight_hosts.py",
            "cluster/test_real_clusters.py",
            "outside/**",
        ],
    )
]
