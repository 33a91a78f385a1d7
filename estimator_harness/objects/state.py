"""What a call has changed in the Python objects of a script, which know nothing of resumes.

    state = ObjectState(roots)     # before the call
    changes = state.changes()      # after it, as JSON
    ObjectState(roots).apply(changes)   # in another process, in place of the call

Each object that the roots lead to is named by its path from them. It is changed in place, and a
changed value refers to it by that name, so whatever was one object stays one object. Only what has
changed is saved, so an edited setting counts.
"""

import collections
import contextlib
import dataclasses
import enum
import functools
import io
import random
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from estimator_harness.objects import encoding
from estimator_harness.objects.checksums import Checksums, checksum_of
from estimator_harness.objects.encoding import CannotEncode, Decoder, Encoder
from estimator_harness.objects.members import SCALARS, Members, label

# The limit for the encoded changes to one object.
MAX_BYTES = 2**24
_MAX_DEPTH = 24
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
# The packages whose objects belong to one graph or one process, and hold nothing to carry over.
_TRANSIENT = {
    *("tensorflow", "tensorflow_estimator", "tensorboard", "tf_keras", "keras", "horovod"),
    *("estimator_harness", "absl", "logging", "threading", "_thread", "concurrent", "tqdm"),
    *("matplotlib", "multiprocessing", "weakref", "rich"),
}
_FROZEN = (tuple, types.MethodType, functools.partial, staticmethod, classmethod, property)
_FIXED_MEMBERS = {"class", "bases"}
_MISSING = object()

Changes = list[list[Any]]


@dataclasses.dataclass
class _Object:
    value: Any
    # Its members at the start or, if it is not looked into, its checksum and its length then.
    members: dict[Any, Any] | None = None
    checksum: bytes | None = None
    length: int = 0
    # Its members that have changed at any time. A change may be applied after an earlier one.
    changed: set[Any] = dataclasses.field(default_factory=set)
    has_changed: bool = False


class ObjectState:
    def __init__(
        self,
        roots: Iterable[Any],
        *,
        kind: str = "",
        checksums: Checksums | None = None,
        movable_folder: str = "",
    ) -> None:
        """Takes a snapshot of the objects that `roots` lead to.

        `kind` is the kind of call. `checksums` knows which large objects such calls leave
        unchanged.
        """
        self._roots: dict[str, Any] = {}
        counts: collections.Counter[str] = collections.Counter()
        for root in roots:
            name = type(root).__name__
            self._roots[f"{name}:{counts[name]}"] = root
            counts[name] += 1
        self._kind = kind
        self._checksums = checksums or Checksums()
        self._folder = movable_folder
        self._members = Members(self._roots.values())
        self._objects = self._find_objects()
        # The names of what has changed and could not be saved.
        self.unsaved: list[str] = []

    def include_new_objects(self) -> None:
        """Names the objects that have been made since the start. All of their state is saved."""
        former = {id(tracked.value): tracked for tracked in self._objects.values()}
        self._objects = self._find_objects()
        for path, found in self._objects.items():
            if id(found.value) in former:
                self._objects[path] = former[id(found.value)]
            elif found.members is not None:
                found.members = {}
                found.has_changed = True
            elif _can_be_refilled(found.value):
                found.has_changed = True
                found.length = 0

    def has_changed(self) -> bool:
        return bool(self.changes() or self.unsaved)

    def changes(self, *, is_final: bool = False) -> Changes:
        known = {id(tracked.value): path for path, tracked in self._objects.items()}
        encoder = Encoder(
            known=known,
            members=self._members,
            is_left_out=is_transient,
            movable_folder=self._folder,
        )
        found = []
        for path, tracked in self._objects.items():
            try:
                own_changes = self._changes_of(tracked)
            except CannotEncode:
                self._note_unsaved(path)
                continue
            for action, name, value in own_changes:
                try:
                    found.append([action, path, encoder.encode((name, value), MAX_BYTES)])
                except CannotEncode:
                    self._note_unsaved(f"{path}.{name}" if action == "assign" else path)
            if is_final and tracked.checksum is not None and not tracked.has_changed:
                self._checksums.trust(tracked.value, self._kind)
        return found

    def apply(self, changes: Changes) -> None:
        """Applies changes, except those to objects that an edited script no longer has."""
        known = {path: tracked.value for path, tracked in self._objects.items()}
        decoder = Decoder(known=known, members=self._members, movable_folder=self._folder)
        for action, path, encoded in changes:
            try:
                name, value = decoder.decode(encoded)
                if path in self._objects:
                    self._apply(self._objects[path], action, name, value)
            except (ValueError, TypeError, LookupError, AttributeError):
                self._note_unsaved(path)

    def assign(self, path: str, value: Any) -> None:
        """Gives the member at a path a whole new value, in place where that is possible."""
        holder = self._roots.get(path.partition(".")[0])
        rest = path.partition(".")[2]
        while members := self._members.of(holder):
            labels = {label(holder, name, position): name for position, name in enumerate(members)}
            if rest in labels and _refill(members[labels[rest]], value):
                return
            step = max((prefix for prefix in labels if rest.startswith(f"{prefix}.")), default=None)
            if step is None:
                self._members.assign(holder, labels.get(rest, rest), value)
                return
            holder = members[labels[step]]
            rest = rest.removeprefix(f"{step}.")

    def _find_objects(self) -> dict[str, _Object]:
        found: dict[str, _Object] = {}
        seen: set[int] = set()
        pending = collections.deque((path, root, 0) for path, root in self._roots.items())
        while pending:
            path, value, depth = pending.popleft()
            if id(value) in seen or _is_immutable(value) or path in found:
                continue
            seen.add(id(value))
            members = self._members.of(value) if depth < _MAX_DEPTH else None
            found[path] = tracked = _Object(value, members)
            if members is not None:
                for position, (name, member) in enumerate(members.items()):
                    pending.append((f"{path}.{label(value, name, position)}", member, depth + 1))
            elif isinstance(value, io.IOBase) or not is_transient(value):
                tracked.checksum = self._checksums.before(value, self._kind)
                tracked.length = len(value) if isinstance(value, list) else 0
        return found

    def _changes_of(self, tracked: _Object) -> list[tuple[str, Any, Any]]:
        """Returns an object's changes, each as an action with its name and its value."""
        value = tracked.value
        if tracked.members is None:
            if tracked.checksum is None or not self._note_other_content(tracked):
                return []
            kept = tracked.length if _has_only_grown(tracked) else 0
            return [("refill", kept, _content(value, kept))]
        if isinstance(value, _FROZEN):
            return []
        if isinstance(value, list | collections.deque):
            return self._changes_of_sequence(tracked, list(tracked.members.values()))
        now = dict(value.items()) if isinstance(value, dict) else self._members.of(value) or {}
        former = tracked.members
        tracked.changed |= {key for key in now if not _is_same(former.get(key, _MISSING), now[key])}
        tracked.changed |= former.keys() - now.keys()
        if not isinstance(value, dict):
            tracked.changed -= _FIXED_MEMBERS
        assigned = [
            ("assign", name, member)
            for name, member in now.items()
            if name in tracked.changed and self._is_state(name) and self._is_state(member)
        ]
        removed = [("remove", name, None) for name in tracked.changed if name not in now]
        changes = [*removed, *assigned]
        if isinstance(value, dict) and not _starts_with(list(now), list(former)):
            changes.append(("order", None, list(now)))
        return changes

    def _changes_of_sequence(
        self, tracked: _Object, former: list[Any]
    ) -> list[tuple[str, Any, Any]]:
        items = list(tracked.value)
        has_same_start = _starts_with(items, former)
        if not has_same_start:
            tracked.changed.add("start")
        tracked.has_changed |= not has_same_start or len(items) > len(former)
        kept = 0 if tracked.changed else len(former)
        return [("refill", kept, items[kept:])] if tracked.has_changed else []

    def _note_other_content(self, tracked: _Object) -> bool:
        if not tracked.has_changed:
            checksum = self._checksums.after(tracked.value, self._kind)
            tracked.has_changed = checksum != tracked.checksum
        return tracked.has_changed

    def _apply(self, tracked: _Object, action: str, name: Any, value: Any) -> None:
        target = tracked.value
        tracked.has_changed = True
        if action == "assign":
            tracked.changed.add(name)
            self._members.assign(target, name, value)
        elif action == "remove":
            tracked.changed.add(name)
            members = target if isinstance(target, dict) else vars(target)
            members.pop(name, None)
        elif action == "order":
            for key in value:
                with contextlib.suppress(KeyError):
                    target[key] = target.pop(key)
        elif isinstance(target, list | collections.deque):
            items = [*list(target)[:name], *value]
            target.clear()
            target.extend(items)
        elif isinstance(target, _GENERATORS):
            encoding.set_generator_state(target, value)
        elif not _refill(target, value, is_loose=True):
            raise ValueError("It has another type or shape.")

    def _is_state(self, value: Any) -> bool:
        """False for a new transient object, such as a tensor, which a hook will make again."""
        known = (tracked.value for tracked in self._objects.values())
        return not is_transient(value) or any(value is other for other in known)

    def _note_unsaved(self, path: str) -> None:
        name = next(part for part in reversed(path.split(".")) if not part.isdecimal())
        if name not in self.unsaved:
            self.unsaved.append(name)


def is_transient(value: Any) -> bool:
    kinds = io.IOBase, types.FunctionType, types.BuiltinFunctionType, types.MethodType
    if isinstance(value, (*kinds, types.ModuleType)):
        return True
    is_data = isinstance(value, type | tuple | enum.Enum | BaseException)
    return not is_data and type(value).__module__.partition(".")[0] in _TRANSIENT


def _is_immutable(value: Any) -> bool:
    return type(value) in SCALARS or isinstance(value, np.generic | types.ModuleType)


def _is_same(former: Any, value: Any) -> bool:
    if former is value:
        return True
    return type(former) is type(value) and type(value) in SCALARS and former == value


def _starts_with(items: list[Any], start: list[Any]) -> bool:
    return len(items) >= len(start) and all(map(_is_same, start, items))


def _has_only_grown(tracked: _Object) -> bool:
    return tracked.length > 0 and checksum_of(tracked.value[: tracked.length]) == tracked.checksum


def _can_be_refilled(value: Any) -> bool:
    kinds = list, collections.deque, dict, set, bytearray, np.ndarray, *_GENERATORS
    return isinstance(value, kinds)


def _content(value: Any, skipped: int) -> Any:
    """Returns a copy of the content, since the object itself would be encoded as its name."""
    if isinstance(value, list | collections.deque):
        return list(value)[skipped:]
    if isinstance(value, _GENERATORS):
        return encoding.generator_state(value)
    if isinstance(value, np.ndarray):
        return value.view(np.ndarray)
    kind = next((cls for cls in (dict, set, bytearray) if isinstance(value, cls)), None)
    if kind is None:
        raise CannotEncode(type(value).__name__)
    return kind(value)


def _refill(target: Any, value: Any, *, is_loose: bool = False) -> bool:
    """Changes an object in place, and returns whether it could. `is_loose` allows a subclass."""
    if type(target) is not type(value) and not (is_loose and isinstance(target, type(value))):
        return False
    if isinstance(target, list | collections.deque | bytearray):
        target.clear()
        target.extend(value)
    elif isinstance(target, dict | set):
        target.clear()
        target.update(value)
    elif isinstance(target, _GENERATORS):
        encoding.set_generator_state(target, encoding.generator_state(value))
    elif isinstance(target, np.ndarray) and target.flags.writeable and target.shape == value.shape:
        target[...] = value
    else:
        return False
    return True
