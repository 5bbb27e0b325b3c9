"""Serializes the attributes of an env and its wrappers to JSON, and back.

Equal envs give equal text, regardless of their history. None, integers and strings are written as themselves,
and any other value as a list that starts with a tag. A shared object is written once. Reading creates objects
without calling their constructors, and only of classes in the `SymbolAllowlist`.
"""

import base64
import enum
import functools
import json
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from io import IOBase
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    SimpleNamespace,
)
from typing import Any

import gymnasium
import numpy as np
from minigrid.core.world_object import WorldObj

from fairgrid.errors import UnsupportedError
from fairgrid.worlds.hosted import rng
from fairgrid.worlds.hosted.checkpoint import MutableParts
from fairgrid.worlds.hosted.symbol_allowlist import SymbolAllowlist

MAX_OBJECTS = 200_000

_MAPPINGS: dict[str, Any] = {item.__name__: item for item in (dict, OrderedDict, Counter, defaultdict)}
_SIMPLE_TYPES = {type(None), str}
_UNSET = object()


class UnserializableError(UnsupportedError):
    """An env holds a value that cannot be serialized."""


@functools.lru_cache(1024)
def _get_slot_names(cls: type) -> tuple[str, ...]:
    members = (item for base in cls.__mro__[:-1] for item in vars(base).items())
    names = (name for name, member in members if isinstance(member, MemberDescriptorType))
    return tuple(name for name in names if not name.startswith("__"))


def _is_plain(cls: type) -> bool:
    """Return whether an instance of `cls` consists only of its attributes."""
    return cls is SimpleNamespace or (cls.__new__ is object.__new__ and cls is not object)


def _track_attribute(parts: MutableParts, owner: Any, name: str) -> None:
    def read() -> Any:
        return getattr(owner, name, _UNSET)

    def write(value: Any) -> None:
        if value is not _UNSET:
            object.__setattr__(owner, name, value)

    parts.accessors.append((read, write))


def _track_array(parts: MutableParts, array: np.ndarray) -> None:
    def write(content: Any) -> None:
        array.flat[:] = content if array.dtype == object else np.frombuffer(content, array.dtype)

    if array.flags.writeable:
        read = (lambda: list(array.flat)) if array.dtype == object else array.tobytes
        parts.accessors.append((read, write))


class SnapshotWriter:
    """Encodes values as JSON data.

    `fixtures` are objects from the constructor that are assumed immutable, such as a font or a logger. With
    `is_initial`, newly seen library objects are added to them. Attributes in `ignored_names` are omitted.
    """

    def __init__(
        self,
        allowlist: SymbolAllowlist,
        fixtures: list[Any],
        ignored_names: frozenset[str],
        known_shapes: dict[Any, Any],
        is_initial: bool = False,
    ) -> None:
        self._allowlist, self._fixtures, self._ignored_names = allowlist, fixtures, ignored_names
        self._known_shapes, self._is_initial = known_shapes, is_initial
        self._fixture_indexes = {id(obj): index for index, obj in enumerate(fixtures)}
        self.seen: dict[int, int] = {}
        self.shapes: dict[Any, int] = {}  # the distinct objects' classes and attributes
        self.parts = MutableParts([], [], [])
        self.references = 0

    def write(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind is str or kind is int:
            return value
        if kind is np.int64:  # MiniGrid mixes these with ints in positions
            return int(value)
        if kind is tuple:
            return ("tuple", *map(self.write, value))
        if kind is bool or kind is np.bool_:
            return ("bool", int(value))
        if kind is float or kind is np.float64:
            return ("float", repr(float(value)))
        if (key := id(value)) in self._fixture_indexes:
            return ("fixed", self._fixture_indexes[key])
        if key in self.seen:
            self.references += 1
            return ("again", self.seen[key])
        if isinstance(value, WorldObj):
            return self._write_object(value)
        if kind is list or kind is np.ndarray:  # the common types skip the type tests below
            return self._write_mutable(value)
        return self._write_immutable(value) or self._write_mutable(value)

    def _write_immutable(self, value: Any) -> Any:
        register_symbol = self._allowlist.register_symbol
        match value:
            case enum.Enum():
                return ("enum", register_symbol(type(value)), self.write(value.value))
            case tuple() if hasattr(value, "_fields"):
                return ("record", register_symbol(type(value)), *map(self.write, value))
            case frozenset():
                return ("frozenset", *self._write_members(value))
            case np.generic():
                return ("scalar", value.dtype.str, base64.b64encode(value.tobytes()).decode())
            case bytes():
                return ("bytes", base64.b64encode(value).decode())
            case range():
                return ("range", value.start, value.stop, value.step)
            case MethodType() if not isinstance(value.__self__, rng.GENERATORS):
                return ("method", self.write(value.__func__), self.write(value.__self__))
            case FunctionType() if "<locals>" in value.__qualname__:
                return None
            case type() | FunctionType():
                return ("name", register_symbol(value))
            case BuiltinFunctionType() if type(value.__self__) is type(json):
                return ("name", register_symbol(value))
        return None

    def _write_members(self, members: Any) -> list[Any]:
        def get_sort_key(member: Any) -> tuple[int, str]:
            return self.seen.get(id(member), -1), repr(self._write_in_isolation(member))

        return [self.write(member) for member in sorted(members, key=get_sort_key)]

    def _write_in_isolation(self, value: Any) -> Any:
        if id(value) in self.seen:
            return None
        writer = SnapshotWriter(
            self._allowlist, list(self._fixtures), self._ignored_names, {}, self._is_initial
        )
        return writer.write(value), list(writer.shapes)

    def _mark_seen(self, value: Any) -> None:
        self.seen[id(value)] = len(self.seen)

    def _write_mutable(self, value: Any) -> Any:
        kind, parts = type(value), self.parts
        if kind in (list, set, deque) or kind in _MAPPINGS.values():
            self._mark_seen(value)
            parts.containers.append(value)
            if kind is list:
                return ("list", *map(self.write, value))
            if kind is set:
                return ("set", *self._write_members(value))
            if kind is deque:
                return ("deque", value.maxlen, *map(self.write, value))
            factory = self.write(getattr(value, "default_factory", None))
            return (kind.__name__, factory, *(self.write(item) for item in value.items() for item in item))
        if kind is np.ndarray and not value.dtype.names:
            self._mark_seen(value)
            _track_array(parts, value)
            if value.dtype == object:
                return ("objects", value.shape, *map(self.write, value.flat))
            return ("array", value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode())
        if kind in rng.GENERATORS:
            self._mark_seen(value)
            parts.generators.append(value)
            return ("generator", *rng.encode_generator(value))
        if kind is CellType:
            self._mark_seen(value)
            _track_attribute(parts, value, "cell_contents")
            return ("cell", self.write(value.cell_contents))
        if kind is FunctionType and self._allowlist.code.is_user_defined(value):
            name = self._allowlist.register_code(value.__code__, value.__globals__)
            return ("function", name, self.write(value.__defaults__), self.write(value.__closure__ or ()))
        is_data = kind is SimpleNamespace or kind.__module__.startswith("minigrid.")
        is_data = is_data or self._allowlist.code.is_user_defined(kind) or not self._is_initial
        if is_data and _is_plain(kind) and not isinstance(value, gymnasium.Space):
            return self._write_object(value)
        if not self._is_initial or (isinstance(value, Iterator) and not isinstance(value, IOBase)):
            raise UnserializableError(f"a {kind.__name__}")
        self._fixture_indexes[id(value)] = len(self._fixtures)
        self._fixtures.append(value)
        return ("fixed", self._fixture_indexes[id(value)])

    def _write_object(self, value: Any) -> Any:
        self.seen[id(value)] = len(self.seen)
        cls, attributes = value.__class__, getattr(value, "__dict__", {})
        self.parts.containers.append(attributes)
        try:  # most objects are identical walls
            shape = self._known_shapes.get(cache_key := (cls, *attributes.items()))
        except TypeError:
            shape = None
        if shape is None:
            for name in (slots := _get_slot_names(cls)):
                _track_attribute(self.parts, value, name)
            values = attributes | {name: getattr(value, name) for name in slots if hasattr(value, name)}
            ignored = self._ignored_names
            pairs = ((name, None if name in ignored else self.write(values[name])) for name in sorted(values))
            shape = (self._allowlist.register_symbol(cls), *(item for pair in pairs for item in pair))
            is_simple = not slots and _SIMPLE_TYPES.issuperset(map(type, values.values()))
            if is_simple and len(self._known_shapes) < 999:
                self._known_shapes[cache_key] = shape
        return ("object", self.shapes.setdefault(shape, len(self.shapes)))


class SnapshotReader:
    """Decodes the output of `SnapshotWriter`. Other input raises ValueError or another built-in error."""

    def __init__(self, allowlist: SymbolAllowlist, fixtures: Sequence[Any], shapes: Sequence[Any]) -> None:
        self._allowlist, self._fixtures, self._shapes = allowlist, fixtures, shapes
        self._seen: list[Any] = []
        self._simple_objects: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._remaining_items = 10 * MAX_OBJECTS

    def read(self, encoded: Any) -> Any:
        if type(encoded) is not list:
            return encoded
        self._remaining_items -= len(encoded)
        if self._remaining_items < 0:
            raise ValueError(f"the snapshot has more than {10 * MAX_OBJECTS:,} items")
        tag, *rest = encoded
        if tag == "object":
            return self._read_object(rest[0])
        if tag in _MAPPINGS:
            mapping = self._mark_seen(_MAPPINGS[tag]())
            if (factory := self.read(rest[0])) is not None:
                mapping.default_factory = factory
            for key, value in zip(rest[1::2], rest[2::2], strict=True):
                key = self.read(key)
                mapping[key] = self.read(value)
            return mapping
        return self._read_tagged(encoded)

    def _mark_seen(self, value: Any) -> Any:
        self._seen.append(value)
        return value

    def _read_tagged(self, encoded: list[Any]) -> Any:
        read, allowlist = self.read, self._allowlist
        match encoded:
            case ["tuple", *items]:
                return tuple(map(read, items))
            case ["list", *items]:
                (result := self._mark_seen([])).extend(map(read, items))
            case ["bool", value]:
                return bool(value)
            case ["float", text]:
                return float(text)
            case ["again", index]:
                return self._seen[index]
            case ["fixed", index]:
                return self._fixtures[index]
            case ["array", dtype, shape, content]:
                return self._mark_seen(np.frombuffer(base64.b64decode(content), dtype).reshape(shape).copy())
            case ["generator", kind, state]:
                return self._mark_seen(rng.decode_generator(kind, state))
            case ["set", *items]:
                (result := self._mark_seen(set())).update(map(read, items))
            case ["deque", max_length, *items]:
                (result := self._mark_seen(deque(maxlen=max_length))).extend(map(read, items))
            case ["objects", shape, *items]:
                result = self._mark_seen(np.empty(len(items), object).reshape(shape))
                for index, item in zip(np.ndindex(result.shape), items, strict=True):
                    result[index] = read(item)
            case ["cell", value]:
                (result := self._mark_seen(CellType())).cell_contents = read(value)
            case ["function", name, defaults, cells]:
                defaults = read(defaults)
                (result := allowlist.make_function(name, read(cells))).__defaults__ = defaults
            case ["enum", name, value] if issubclass(allowlist[name], enum.Enum):
                return allowlist[name](read(value))
            case ["record", name, *items]:
                return tuple.__new__(allowlist[name], map(read, items))
            case ["frozenset", *items]:
                return frozenset(map(read, items))
            case ["scalar", dtype, content]:
                return np.frombuffer(base64.b64decode(content), dtype)[0]
            case ["bytes", content]:
                return base64.b64decode(content)
            case ["range", start, stop, step]:
                return range(start, stop, step)
            case ["method", function, owner]:
                return MethodType(read(function), read(owner))
            case ["name", name]:
                return allowlist[name]
            case _:
                raise ValueError(f"unknown tag {encoded[0]!r:.40}")
        return result

    def _read_object(self, index: int) -> Any:
        if simple := self._simple_objects.get(index):
            self._seen.append(result := object.__new__(simple[0]))
            result.__dict__.update(simple[1])
            return result
        name, *items = self._shapes[index]
        self._remaining_items -= len(items)
        cls = self._allowlist[name]
        if not isinstance(cls, type) or not _is_plain(cls):
            raise ValueError(f"{name} is not a plain class")
        result = self._mark_seen(SimpleNamespace() if cls is SimpleNamespace else object.__new__(cls))
        slots = _get_slot_names(cls)
        for key, value in zip(items[::2], items[1::2], strict=True):
            if key in slots:
                object.__setattr__(result, key, self.read(value))
            else:
                result.__dict__[key] = self.read(value)
        if isinstance(result, WorldObj) and not slots and list not in map(type, items):
            self._simple_objects[index] = cls, dict(result.__dict__)
        return result
