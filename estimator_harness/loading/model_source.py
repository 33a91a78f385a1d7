"""Turns each form of MODEL into a trial class.

source = locate("digits")        # quick, and imports none of the model
trial_class = source.load()
"""

import dataclasses
import importlib
import importlib.util
import inspect
import os
import sys
from pathlib import Path
from types import ModuleType

from estimator_harness.api.trial import EstimatorTrial
from estimator_harness.compat.tf1 import hints
from estimator_harness.errors import HarnessError, UsageError, suggest, user_traceback
from estimator_harness.loading import importing, plugins

_MODEL_FILE = "model_def.py"


@dataclasses.dataclass(frozen=True)
class ModelSource:
    # A MODEL that works from any folder; None for a class that can't be imported.
    reference: str | None
    file: Path | None
    module_name: str | None = None
    class_name: str | None = None
    given_class: type[EstimatorTrial] | None = None
    own_name: str | None = None
    # Takes the place of the config.yaml beside a model_def.py.
    own_config: Path | None = None

    @property
    def name(self) -> str:
        """A short name, for the default run directory."""
        if self.own_name:
            return self.own_name
        if self.file is None:
            return str(self.class_name)
        return self.file.parent.name if self.file.name == _MODEL_FILE else self.file.stem

    @property
    def config_file(self) -> Path | None:
        return self.own_config or self.beside("config.yaml")

    def beside(self, name: str) -> Path | None:
        """A file of a model's folder, if the model has one."""
        if self.file is None or self.file.name != _MODEL_FILE:
            return None
        path = self.file.with_name(name)
        return path if path.exists() else None

    def load(self) -> type[EstimatorTrial]:
        with importing.gc_frozen():
            found = self.given_class or self._pick_class(self._import())
        return _checked(found, str(self.reference))

    def _import(self) -> ModuleType:
        try:
            with hints.suggesting(hints.FOR_A_TRIAL):
                if self.module_name:
                    return importlib.import_module(self.module_name)
                assert self.file is not None
                return importing.import_file(self.file)
        except HarnessError:
            raise
        except Exception as error:
            hint = ""
            if isinstance(error, ModuleNotFoundError) and error.name == "determined":
                hint = "\nIn its import lines, write estimator_harness.determined for determined."
            raise UsageError(
                f"Importing the model {self.reference} failed.\n{user_traceback(error)}{hint}"
            ) from None

    def _pick_class(self, module: ModuleType) -> object:
        trials = {name: value for name, value in vars(module).items() if _is_trial(value)}
        where = self.module_name or self.file
        if self.class_name:
            found: object = module
            for name in self.class_name.split("."):
                if not hasattr(found, name):
                    raise UsageError(f"{where} has no class '{name}'.{suggest(name, trials)}")
                found = getattr(found, name)
            return found
        users = {cls for cls in trials.values() if not _is_harness_base(cls)}
        own = {cls for cls in users if cls.__module__ == module.__name__} or users
        candidates = {cls for cls in own if not inspect.isabstract(cls)} or own
        if not candidates:
            raise UsageError(f"{where} has no trial. Define a subclass of eh.EstimatorTrial in it.")
        names = sorted(cls.__name__ for cls in candidates)
        if len(names) > 1:
            raise UsageError(
                f"{where} has several trials: {', '.join(names)}. Name one: {where}:{names[0]}"
            )
        return candidates.pop()


Model = str | os.PathLike[str] | type[EstimatorTrial] | ModelSource


def locate(model: Model, entrypoint: str | None = None) -> ModelSource:
    """Finds a model without importing it.

    `entrypoint`, as `module:Class`, chooses within a folder or a file that names no class.
    """
    if isinstance(model, ModelSource):
        return model
    if not isinstance(model, str | os.PathLike):
        return _locate_class(_checked(model, "The model"))
    text = os.path.expanduser(model)
    place, colon, class_name = text.rpartition(":")
    if not colon or os.path.exists(text):
        place, class_name = text, ""
    path = Path(place)
    if entrypoint and not class_name:
        path, class_name = _at_entrypoint(path, entrypoint)
    installed = plugins.installed()
    named = [plugin for plugin in installed if plugin.name == model]
    # A plug-in wins over a folder of its name, which is often just its data or its runs.
    if named and not (class_name or (path / _MODEL_FILE).is_file()):
        return _plugin_source(named)
    if place and path.is_dir() and (not class_name or (path / _MODEL_FILE).exists()):
        path /= _MODEL_FILE
        if not path.is_file():
            raise UsageError(f"The folder {place} has no {_MODEL_FILE}. Name the model's file.")
    if path.is_file():
        if path.suffix != ".py":
            raise UsageError(f"The model {place} is not a .py file. A config goes in --config.")
        return _file_source(importing.real_path(path), class_name or None)
    if class_name and path.suffix != ".py" and all(map(str.isidentifier, place.split("."))):
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # As `python -m` does.
        return _module_source(place, _module_file(place), class_name)
    names = [plugin.name for plugin in installed]
    raise UsageError(
        f"There is no model '{text}'.{suggest(text, names)} MODEL is a plug-in "
        f"({', '.join(names) or 'none is installed'}), a folder with a {_MODEL_FILE}, "
        "a .py file, file.py:Class or package.module:Class."
    )


def _at_entrypoint(path: Path, entrypoint: str) -> tuple[Path, str]:
    module, _, class_name = entrypoint.partition(":")
    parts = module.split(".")
    if not path.is_dir():
        is_named = path.is_file() and path.stem == parts[-1]
        return path, class_name if is_named else ""
    for file in (path.joinpath(*parts).with_suffix(".py"), path.joinpath(*parts, "__init__.py")):
        if file.is_file():
            open_context(file, entrypoint)
            return file, class_name
    raise UsageError(f"The entrypoint is {entrypoint}, but {path} has no {'/'.join(parts)}.py.")


def open_context(file: Path, entrypoint: str) -> None:
    """Lets a model import from the folder that its entrypoint starts in, as in Determined."""
    depth = entrypoint.partition(":")[0].count(".")
    if file.name == "__init__.py":
        depth += 1
    folders = importing.real_path(file).parents
    if 0 < depth < len(folders) and str(folders[depth]) not in sys.path:
        sys.path.append(str(folders[depth]))


def _plugin_source(named: list[plugins.Plugin]) -> ModelSource:
    plugin = named[0]
    if len({rival.target for rival in named}) > 1:
        choices = " or ".join(f"{rival.target} ({rival.package})" for rival in named)
        raise UsageError(f"Several packages add the model '{plugin.name}'. Name {choices}.")
    try:
        if plugin.module_and_class is None:
            raise UsageError(f"Its entry point, '{plugin.target}', is not module:Class.")
        module, class_name = plugin.module_and_class
        file = _module_file(module)
    except UsageError as error:
        raise UsageError(
            f"The plug-in {plugin.name} of {plugin.package} is broken. {error}"
        ) from None
    return ModelSource(plugin.name, file, module, class_name, own_name=plugin.name)


def _file_source(file: Path, class_name: str | None) -> ModelSource:
    return ModelSource(f"{file}:{class_name}" if class_name else str(file), file, None, class_name)


def _module_source(module_name: str, file: Path | None, class_name: str) -> ModelSource:
    # An installed package is found by name from anywhere. Any other needs its path.
    is_installed = file is None or {"site-packages", "dist-packages"} & set(file.parts)
    place = module_name if is_installed else file
    return ModelSource(f"{place}:{class_name}", file, module_name, class_name)


def _locate_class(trial_class: type[EstimatorTrial]) -> ModelSource:
    name = trial_class.__qualname__
    module_name = trial_class.__module__
    file = importing.file_of(sys.modules.get(module_name))
    if file is None or "<locals>" in name:
        source = ModelSource(None, file, None, name)
    elif module_name == "__main__":
        source = _file_source(file, name)
    else:
        source = _module_source(module_name, file, name)
    return dataclasses.replace(source, given_class=trial_class)


def _module_file(name: str) -> Path | None:
    try:
        spec = plugins.find_spec(name) or importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        spec = None
    if spec is None:
        raise UsageError(
            f"There is no module '{name}'. Install its package, or give a file's path."
        )
    return importing.real_path(Path(spec.origin)) if spec.has_location and spec.origin else None


def _is_trial(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, EstimatorTrial)


def _is_harness_base(trial_class: type) -> bool:
    return trial_class.__module__.startswith("estimator_harness.")


def _checked(value: object, label: str) -> type[EstimatorTrial]:
    if not isinstance(value, type) or not issubclass(value, EstimatorTrial):
        raise UsageError(f"{label} must be a subclass of eh.EstimatorTrial, but is {value!r:.100}.")
    if inspect.isabstract(value):
        missing = ", ".join(sorted(value.__abstractmethods__))
        raise UsageError(f"The trial {value.__name__} must define {missing}.")
    return value
