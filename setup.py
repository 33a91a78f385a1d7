"""Package layout, and the build of the native kernels. The metadata is in pyproject.toml."""

from glob import glob

from setuptools import Extension, find_packages, setup

# model_defs/ installs under a name of ours, so that it can't collide with a user's own.
MODELS = "estimator_harness_models"

# A plain shared library, which needs neither Python's headers nor TensorFlow's. Without a compiler,
# the package installs all the same. estimator_harness/BUILD reads the same flags.
NATIVE = "estimator_harness/kernels/native"
with open(f"{NATIVE}/compile_flags.txt") as flags:
    KERNELS = Extension(
        "estimator_harness.kernels._native",
        sources=sorted(glob(f"{NATIVE}/*.cc")),
        depends=sorted(glob(f"{NATIVE}/*.h") + glob(f"{NATIVE}/*.txt")),
        extra_compile_args=flags.read().split(),
        extra_link_args=["-pthread"],
        libraries=["dl"],
        py_limited_api=True,
        optional=True,
    )

setup(
    ext_modules=[KERNELS],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
    packages=[
        *find_packages(include=["estimator_harness", "estimator_harness.*"]),
        MODELS,
        *(f"{MODELS}.{name}" for name in find_packages("model_defs")),
    ],
    package_dir={MODELS: "model_defs"},
    package_data={"": ["*.yaml", "py.typed", "native/*", "template/*.in", "templates/*"]},
)
