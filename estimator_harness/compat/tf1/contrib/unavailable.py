"""What stands for a name that can't be provided. Importing it is harmless; using it is an error."""

import os
import traceback
from types import ModuleType
from typing import Any, NoReturn

from estimator_harness.errors import UsageError


class Unavailable(ModuleType):
    """It may have been a module, class, function or constant, so it refuses all their uses."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name)
        self.__problem = problem

    def __getattr__(self, name: str) -> "Unavailable":
        if name.startswith("__"):
            raise AttributeError(name)
        return Unavailable(f"{self.__name__}.{name}", self.__problem)

    def __mro_entries__(self, bases: Any) -> tuple[type]:
        """A subclass can be defined, but not constructed."""
        return (type("Unavailable", (), {"__new__": self.__refuse}),)

    def __instancecheck__(self, value: object) -> bool:
        return False

    __subclasscheck__ = __instancecheck__

    def __deepcopy__(self, memo: Any) -> "Unavailable":
        return self  # Estimator copies its `params`.

    def __repr__(self) -> str:
        return f"<unavailable {self.__name__}>"

    def __refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        # The command shows a UsageError without its traceback.
        frames = (
            frame for frame in reversed(traceback.extract_stack()) if _is_callers(frame.filename)
        )
        place = next(
            (f"\nIt is used in {frame.filename}, line {frame.lineno}." for frame in frames), ""
        )
        raise UsageError(f"{self.__name__} {self.__problem}{place}")

    __call__ = __bool__ = __str__ = __int__ = __float__ = __iter__ = __getitem__ = __refuse
    __eq__ = __ne__ = __hash__ = __add__ = __radd__ = __mul__ = __rmul__ = __refuse


def _is_callers(file: str) -> bool:
    is_generated = os.path.basename(file).startswith("__autograph_generated")
    return file != __file__ and f"tensorflow{os.sep}python" not in file and not is_generated
