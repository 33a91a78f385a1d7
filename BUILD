alias(
    name = "estimator-harness",
    actual = "//estimator_harness:command",
    visibility = ["//visibility:public"],
)

# What the suite reads.
filegroup(
    name = "docs",
    srcs = glob(["docs/**"]) + [
        "CHANGELOG.md",
        "CONTRIBUTING.md",
        "README.md",
        "pyproject.toml",
    ],
    visibility = ["//tests:__pkg__"],
)
