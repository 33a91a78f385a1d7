"""Package layout. The metadata is in pyproject.toml."""

from setuptools import find_packages, setup

# model_defs/ installs under a name of ours, so that it can't collide with a user's own.
MODELS = "estimator_harness_models"

setup(
    packages=[
        *find_packages(include=["estimator_harness", "estimator_harness.*"]),
        MODELS,
        *(f"{MODELS}.{name}" for name in find_packages("model_defs")),
    ],
    package_dir={MODELS: "model_defs"},
    package_data={"": ["*.yaml", "py.typed", "template/*.in", "templates/*"]},
)
