"""What the distribution of an imported module says that it needs."""

import functools
import itertools
import re
import sysconfig
from collections.abc import Collection
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from estimator_harness.compat.restore.import_redirects import Importer


def package_of(importer: Importer) -> str:
    """The top-level package, also of a module that runs as `__main__`."""
    name = getattr(importer.get("__spec__"), "name", None) or importer.get("__name__", "")
    return str(name).partition(".")[0]


def packages_of_file(file: str) -> set[str]:
    """The top-level package that a script is in, or those of the distribution that installed it."""
    path = Path(file).resolve()
    if path.parent == Path(sysconfig.get_path("scripts")).resolve():
        return _installed_with(path)
    around = list(
        itertools.takewhile(lambda parent: (parent / "__init__.py").is_file(), path.parents)
    )
    return {around[-1].name} if around else set()


def _installed_with(command: Path) -> set[str]:
    for distribution in metadata.distributions():
        record = distribution.read_text("RECORD") or ""
        if f"/{command.parent.name}/{command.name}," in record:
            return set(re.findall(r"(?m)^(\w+)(?:/|\.py,)", record))
    return set()


def rules_out(importer: Importer, distributions: Collection[str], major: int) -> bool:
    """Whether it names one of `distributions`, in an extra or not, and never with that version."""
    named = [
        requirement.specifier
        for requirement in _requirements(importer)
        if canonicalize_name(requirement.name) in distributions
    ]
    releases = [f"{major}.{minor}.{patch}" for minor in range(16) for patch in range(6)]
    return bool(named) and not any(
        release in specifier for specifier in named for release in releases
    )


def requires(importer: Importer, distribution: str) -> bool:
    return any(
        canonicalize_name(requirement.name) == distribution
        for requirement in _requirements(importer)
    )


def _requirements(importer: Importer) -> list[Requirement]:
    package, file = package_of(importer), Path(str(importer.get("__file__")).removesuffix(".py"))
    homes = [candidate for candidate in (file, *file.parents) if candidate.name == package]
    return [requirement for home in homes for requirement in _declared(home.parent, package)]


@functools.cache
def _declared(folder: Path, package: str) -> list[Requirement]:
    """Only the package's own folder is searched, so an editable install declares nothing."""
    found = []
    for distribution in metadata.distributions(path=[str(folder)]):
        if re.search(
            rf"(?m)^{re.escape(package)}(/|\.py,)", distribution.read_text("RECORD") or ""
        ):
            for text in distribution.requires or ():
                try:
                    found.append(Requirement(text))
                except InvalidRequirement:  # Old packages have some that pip used to take.
                    continue
    return found
