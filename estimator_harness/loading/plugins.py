"""The models that installed packages add, found without importing any of them."""

import ast
import dataclasses
import importlib.util
import re
from importlib import machinery, metadata
from pathlib import Path

GROUP = "estimator_harness.models"
_TARGET = re.compile(r"\s*(\w+(?:\.\w+)*)\s*(?::\s*(\w+(?:\.\w+)*))?\s*(?:\[.*\])?\s*")


@dataclasses.dataclass(frozen=True)
class Plugin:
    name: str
    package: str
    # The entry point's value, which should be `module:Class`.
    target: str

    @property
    def module_and_class(self) -> tuple[str, str | None] | None:
        match = _TARGET.fullmatch(self.target)
        return (match[1], match[2]) if match else None

    def describe(self) -> str:
        """The first line of its module's docstring, or what is plainly wrong with it."""
        if self.module_and_class is None:
            return f"broken: '{self.target}' is not module:Class"
        module, _ = self.module_and_class
        spec = find_spec(module)
        if spec is None:
            return f"broken: there is no module '{module}'"
        try:
            docstring = ast.get_docstring(ast.parse(Path(str(spec.origin)).read_bytes()))
        except SyntaxError as error:
            is_source = str(spec.origin).endswith(".py")
            return f"broken: {spec.origin}, line {error.lineno}: {error.msg}" if is_source else ""
        except (OSError, ValueError):  # In an archive, or compiled.
            return ""
        return (docstring or "").partition("\n")[0]


def installed() -> list[Plugin]:
    """Returns the plug-ins, sorted by name. Two packages may use the same name."""
    found: dict[tuple[str, str], Plugin] = {}
    for package in metadata.distributions():
        try:
            entries = [entry for entry in package.entry_points if entry.group == GROUP]
            label = f"{package.name} {package.version}" if entries else ""
        except (ValueError, TypeError, KeyError, OSError):  # One package's damaged metadata.
            continue
        for entry in entries:
            # A package that is on the path twice counts once, as for an import.
            key = entry.name, re.sub(r"[-_.]+", "-", str(package.name).lower())
            found.setdefault(key, Plugin(entry.name, label, entry.value))
    return [found[key] for key in sorted(found)]


def find_spec(module: str) -> machinery.ModuleSpec | None:
    """Like `importlib.util.find_spec`, but without importing the parent packages."""
    top, *inner = module.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    for name in inner:
        folders = list(spec.submodule_search_locations or ()) if spec else []
        spec = machinery.PathFinder.find_spec(name, folders)
    return spec
