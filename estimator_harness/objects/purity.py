"""Whether a function only builds a graph, and all that this graph then depends on.

    before = purity.snapshot([model_fn, params])    # None unless the function is known to be pure
    ...
    before == purity.snapshot([model_fn, params])   # It would build the same again.

The user's code may use data, more such code, and the libraries that are listed here. Anything else,
such as `print`, a logger, a clock, a file or a tensor from outside, may be noticed or may change.
"""

import builtins
import contextlib
import dis
import enum
import functools
import itertools
import re
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from absl import flags

from estimator_harness.objects import checksums
from estimator_harness.objects.members import NAMESPACES, SCALARS, Members

# The modules whose functions and objects add to the graph, and do no more.
_GRAPH_BUILDERS = re.compile(
    r"""tensorflow\.python\.(ops|framework|feature_column|layers|util|module|summary\.(tb_)?summary$
        |keras\.optimizer_v2|saved_model\.signature|training\.(?!.*(checkpoint|warm_starting)))
    |(tf_)?keras\.src\.(activations|backend|constraints|engine|feature_column|initializers|layers
        |legacy_tf_layers|losses|metrics|optimizers|regularizers|utils\.(losses|metrics)_utils)
    |tensorflow_estimator\.python\.estimator\.(canned|export\.export|extenders|head|mode_keys
        |model_fn|run_config)
    |estimator_harness\.compat\.(early_tf2|tf1\.contrib\.(?!learn|predictor))
    |tensorboard\.plugins\.\w+\.summary_v2|tf_slim\.(layers|losses|ops)""",
    re.VERBOSE,
)
_PURE_MODULES = re.compile(
    r"numpy(?!\.random|.*npyio)|(_?(abc|collections|functools|operator)|contextlib|copy|dataclasses"
    r"|enum|itertools|math|re|six|typing)\b"
)
# The members of those modules, and of `builtins`, that reach outside.
_EFFECTS = frozenset(
    {"print_", "__import__", "breakpoint"}
    | {"eval", "exec", "getattr", "globals", "hash", "id", "input", "open", "print", "vars"}
    | {"fromfile", "genfromtxt", "load", "loadtxt", "memmap", "save", "savetxt", "savez", "empty"}
    | {"datetime64", "fromregex", "savez_compressed"}
)
# The members of `os.path` that look at no file.
_PATH_TEXT = frozenset({"basename", "dirname", "isabs", "join", "normpath", "split", "splitext"})
# Those of a Keras model or an array that the function itself makes, which no walk can see.
_METHODS_WITH_EFFECTS = {"summary()", "save", "save_weights", "load_weights", "tofile", "dump"}
_OF_ONE_GRAPH = (tf.Graph, tf.Module, tf.Operation, tf.Tensor, tf.Variable)
_MAX_OBJECTS = 100_000


class _Impure(Exception):
    pass


class _Same:
    """Equals another only if both hold the same object."""

    def __init__(self, held: object) -> None:
        self.held = held

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.held is self.held


def snapshot(roots: Iterable[Any], *, unread: tuple[type, ...] = ()) -> list[Any] | None:
    """`unread` are the classes whose objects are known to have no part in the graph."""
    roots = list(roots)
    try:
        return _Walk(Members(roots), unread).run(roots)
    except _Impure:
        return None


class _Walk:
    def __init__(self, members: Members, unread: tuple[type, ...]) -> None:
        self._is_users, self._unread = members.is_users, unread
        # The attributes that the user's code names. Any module may be the one that it means.
        self._names: dict[str, None] = {}
        self._modules: list[tuple[types.ModuleType, set[str]]] = []

    def run(self, roots: list[Any]) -> list[Any]:
        found: list[Any] = []
        seen: dict[int, tuple[int, Any]] = {}
        pending = roots
        while pending or (pending := list(self._named_in_modules())):
            value = pending.pop()
            if type(value) in SCALARS or isinstance(value, np.generic | np.dtype | range):
                found.append(repr(value))
            elif id(value) in seen:
                found.append(seen[id(value)][0])
            elif len(seen) > _MAX_OBJECTS:
                raise _Impure
            else:
                seen[id(value)] = len(seen), value
                own, held = self._open(value)
                pending += (held := list(held))
                found += [_Same(type(value)), own, len(held)]
        return found

    def _named_in_modules(self) -> Iterator[Any]:
        for module, taken in self._modules:
            for name in [name for name in self._names if name not in taken]:
                taken.add(name)
                with contextlib.suppress(Exception):  # It is another module's, or it fails anyway.
                    if isinstance(member := getattr(module, name), types.ModuleType):
                        hasattr(member, "__path__")  # A lazy module now puts the real one in place.
                    yield from (name, getattr(module, name))

    def _open(self, value: Any) -> tuple[Any, Iterable[Any]]:
        """Returns what an object is by itself, and what it holds."""
        if isinstance(value, types.ModuleType):
            self._modules.append((value, set()))
        if isinstance(value, (types.ModuleType, enum.Enum, tf.DType, np.ufunc, *self._unread)):
            return _Same(value), ()
        if isinstance(value, np.ndarray) and value.dtype != object:
            return checksums.checksum_of(value), (value.shape, value.dtype)
        if isinstance(value, types.FunctionType):
            return _Same(value.__code__), self._of_function(value)
        if isinstance(value, types.MethodType):
            return None, (value.__self__, value.__func__)
        if isinstance(value, functools.partial):
            return None, (value.func, value.args, value.keywords)
        if isinstance(value, staticmethod | classmethod | property):
            return None, [getattr(value, name, None) for name in ("__func__", "fget", "fset")]
        if isinstance(value, type) and self._is_users(value.__module__):
            own = [held for name, held in vars(value).items() if _is_users_member(name, held)]
            return _Same(value), [*own, *value.__bases__]
        if isinstance(value, (type, types.BuiltinFunctionType, type(np.sum))):
            _require_pure(value)
            owner = getattr(value, "__self__", None)
            return _Same(value), () if isinstance(owner, types.ModuleType) else [owner]
        if hasattr(type(value), "DESCRIPTOR"):
            return value.SerializeToString(deterministic=True), ()
        if isinstance(value, flags.FlagValues) or type(value).__name__ == "_FlagsWrapper":
            return None, [value.flag_values_dict()]
        return None, self._of_instance(value)

    def _of_instance(self, value: Any) -> list[Any]:
        kind = type(value)
        held: list[Any] = [*value.items()] if isinstance(value, dict) else []
        if isinstance(value, list | tuple | set | frozenset):
            held = list(value)
        elif not isinstance(value, (dict, *NAMESPACES)):
            is_known = self._is_users(kind.__module__) or _GRAPH_BUILDERS.match(kind.__module__)
            if not is_known or isinstance(value, _OF_ONE_GRAPH) or _has_hidden_data(kind):
                raise _Impure
        if kind not in (dict, list, tuple, *NAMESPACES):
            slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
            held += [kind, *(getattr(value, name, None) for name in slots if name[:2] != "__")]
        return [*held, *getattr(value, "__dict__", {}).items()]

    def _of_function(self, function: types.FunctionType) -> list[Any]:
        closure = []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It has not been assigned yet.
                closure.append(cell.cell_contents)
        namespace = function.__globals__
        if self._is_users(namespace.get("__name__")):
            global_names, attribute_names = _names(function.__code__)
            if _METHODS_WITH_EFFECTS.intersection(attribute_names):
                raise _Impure
            self._names.update(dict.fromkeys(attribute_names))
            named = [namespace.get(name, vars(builtins).get(name)) for name in global_names]
            defaults = function.__defaults__, function.__kwdefaults__
            return [*closure, *named, *defaults, vars(function)]
        if hasattr(function, "__wrapped__"):  # A library's decorator.
            _require_pure(function, namespace["__name__"])
            return [function.__wrapped__]
        _require_pure(function)
        return closure if "<locals>" in function.__qualname__ else []


def _has_hidden_data(kind: type) -> bool:
    """Whether it extends a class that is written in C, such as `float`."""
    bases = kind.__mro__[:-1]
    return any(isinstance(vars(base).get("__new__"), types.BuiltinFunctionType) for base in bases)


def _is_users_member(name: str, value: Any) -> bool:
    """False for what Python itself puts into a class."""
    is_field = type(value).__name__.endswith(("_descriptor", "_tuplegetter"))
    is_code = isinstance(value, types.FunctionType | staticmethod | classmethod | property)
    return not is_field and (is_code or not name.startswith(("__", "_abc_")))


def _require_pure(member: Any, module: str | None = None) -> None:
    module = module or member.__module__ or ""
    if module == "posixpath" and member.__name__ in _PATH_TEXT:
        return
    is_plain = module == "builtins" or _PURE_MODULES.match(module)
    if not (_GRAPH_BUILDERS.match(module) or (is_plain and member.__name__ not in _EFFECTS)):
        raise _Impure


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals and the attributes that code names, itself or in the functions that it nests."""
    global_names, attribute_names = [], []
    for instruction, following in itertools.pairwise(dis.get_instructions(code)):
        if instruction.opname == "IMPORT_NAME":
            raise _Impure
        if instruction.opname.endswith(("_GLOBAL", "_NAME")):
            global_names.append(instruction.argval)
        elif instruction.opname.endswith(("_ATTR", "_METHOD")):
            attribute_names.append(instruction.argval)
            if instruction.argval == "summary" and not following.opname.endswith(
                ("_ATTR", "_METHOD")
            ):
                attribute_names.append("summary()")  # It is not the module `tf.summary`.
    for nested in code.co_consts:
        if isinstance(nested, types.CodeType):
            global_names += _names(nested)[0]
            attribute_names += _names(nested)[1]
    return global_names, attribute_names
