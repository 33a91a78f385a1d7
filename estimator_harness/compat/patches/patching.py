"""Changes to TensorFlow's objects and modules that last for one block."""

import contextlib
from collections.abc import Iterator
from typing import Any

_MISSING = object()


@contextlib.contextmanager
def overriding(target: object, **attributes: Any) -> Iterator[None]:
    """Shadows attributes and methods on one object or module, leaving its class alone."""
    fields = vars(target)
    previous = {name: fields.get(name, _MISSING) for name in attributes}
    fields.update(attributes)
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is _MISSING:
                del fields[name]
            else:
                fields[name] = value


@contextlib.contextmanager
def overriding_methods(cls: type, **methods: Any) -> Iterator[None]:
    """Replaces methods that a class defines itself, for all its objects."""
    previous = {name: vars(cls)[name] for name in methods}
    for name, method in methods.items():
        setattr(cls, name, method)
    try:
        yield
    finally:
        for name, method in previous.items():
            setattr(cls, name, method)
