"""Serializes the attributes of an env and its wrappers, as a diff against their constructed values."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from fairgrid.errors import LimitError, UnsupportedError
from fairgrid.worlds.hosted.checkpoint import Checkpoint, MutableParts
from fairgrid.worlds.hosted.schema import MAX_SNAPSHOT_LENGTH
from fairgrid.worlds.hosted.snapshot import MAX_OBJECTS, SnapshotReader, SnapshotWriter, UnserializableError
from fairgrid.worlds.hosted.symbol_allowlist import SymbolAllowlist

# Attributes of Gymnasium and MiniGrid that are not episode state. A snapshot cannot set them.
_FRAMEWORK_ATTRIBUTES = frozenset({
    "env", "spec", "_cached_spec", "metadata", "_metadata", "actions", "action_space", "_action_space",
    "observation_space", "_observation_space", "reward_range", "_reward_range", "_np_random_seed",
    "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs", "render_mode", "screen_size", "render_size",
    "window", "clock", "highlight", "tile_size", "agent_pov", "step_count",
})  # fmt: skip
_DELETED = ["deleted"]
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)


def _is_framework_attribute(name: str, value: Any) -> bool:
    return name in _FRAMEWORK_ATTRIBUTES and (
        name != "clock" or value is None
    )  # a class may have its own `clock`


class SavedAttributes(NamedTuple):
    """A JSON snapshot, and the mutable objects that were visited to write it."""

    text: str
    parts: MutableParts


class AttributeStore:
    """Saves and loads the attributes of `layers`: a newly constructed env, then its wrappers."""

    def __init__(self, layers: Sequence[Any], allowlist: SymbolAllowlist) -> None:
        self._layers, self._allowlist = list(layers), allowlist
        self._fixtures = list(layers)
        self._known_shapes: dict[Any, Any] = {}
        names = allowlist.code.get_names()
        # MiniGrid writes `init_pos` but never reads it. Storing it would make equal states differ.
        self._ignored_names = frozenset({"init_pos"} - names)
        self._spaces = [layer.action_space for layer in layers] if "sample" in names else []
        for space in self._spaces:
            space.seed(0)
        self._initial_attributes = [dict(vars(layer)) for layer in layers]
        self._constants: list[dict[str, Any]] = [{} for _ in layers]
        self._save(None, is_initial=True)

    def set_fixed_attribute(self, name: str, value: Any) -> None:
        """Set an attribute of the env that is excluded from snapshots and survives `load`."""
        vars(self._layers[0])[name] = self._initial_attributes[0][name] = value
        self._fixtures.append(value)
        self._constants[0][name] = ("fixed", len(self._fixtures) - 1)

    def get_numeric_constants(self) -> dict[str, str]:
        """Return the numbers that the constructors set, which a snapshot omits until they change."""
        return {
            name if depth == 0 else f"{type(self._layers[depth]).__name__}.{name}": repr(float(value))
            for depth, constants in enumerate(self._constants)
            for name in sorted(constants)
            if isinstance(value := self._initial_attributes[depth][name], int | float)
        }

    def save(self, extra: Any = None) -> SavedAttributes:
        return self._save(extra, is_initial=False)

    def make_checkpoint(self) -> Checkpoint:
        return Checkpoint(self.save().parts)

    def _save(self, extra: Any, is_initial: bool) -> SavedAttributes:
        writer = SnapshotWriter(
            self._allowlist, self._fixtures, self._ignored_names, self._known_shapes, is_initial
        )
        # `Grid.__eq__` compares only the encoded cells, so track the grid's identity too.
        writer.parts.accessors.append((lambda: id(self._layers[0].grid), lambda same: None))
        layers = []
        for layer, initial, constants in zip(
            self._layers, self._initial_attributes, self._constants, strict=True
        ):
            attributes = vars(layer)
            writer.parts.containers.append(attributes)
            changes: dict[str, Any] = dict.fromkeys(sorted(initial.keys() - attributes.keys()), _DELETED)
            # The grid comes first, so that objects in sets are sorted by their cells.
            for name in sorted(attributes, key=lambda name: (name != "grid", name)):
                value = attributes[name]
                if (name in constants and value is initial[name]) or _is_framework_attribute(name, value):
                    continue
                initial_counts = len(writer.seen), writer.references
                try:
                    encoded = writer.write(value)
                except (UnserializableError, RecursionError) as error:
                    raise UnsupportedError(
                        f"{type(layer).__name__}.{name} holds {error}, which cannot be stored in a state; "
                        "keep plain data there, such as numbers, lists, arrays and simple objects"
                    ) from None
                if is_initial and initial_counts == (len(writer.seen), writer.references):
                    constants[name] = encoded
                elif constants.get(name, _DELETED) != encoded:
                    changes[name] = encoded
            layers.append(changes)
        encoded_extra = writer.write((extra, *(space.np_random for space in self._spaces)))
        text = _ENCODER.encode([layers, encoded_extra, list(writer.shapes)])
        if len(text) > MAX_SNAPSHOT_LENGTH or len(writer.seen) > MAX_OBJECTS:
            raise LimitError(
                f"the env's attributes take {len(text):,} characters, past the limit of "
                f"{MAX_SNAPSHOT_LENGTH:,}; keep large constant tables on the class or in the module"
            )
        return SavedAttributes(text, writer.parts)

    def load(self, text: str) -> Any:
        """Restore the snapshot `text` and return its `extra` value. On an error, no attribute changes."""
        layers, encoded_extra, shapes = json.loads(text)
        reader = SnapshotReader(self._allowlist, self._fixtures, shapes)
        loaded = []
        for initial, changes in zip(self._initial_attributes, layers, strict=True):
            attributes = dict(initial)
            for name, encoded in changes.items():
                if _is_framework_attribute(name, attributes.get(name)) and name != "clock":
                    raise ValueError(f"a state cannot set the attribute {name!r}")
                if encoded == _DELETED:
                    del attributes[name]
                else:
                    attributes[name] = reader.read(encoded)
            loaded.append(attributes)
        extra, *generators = reader.read(encoded_extra)
        for space, generator in list(zip(self._spaces, generators, strict=True)):
            space._np_random = generator
        for layer, attributes in zip(self._layers, loaded, strict=True):
            vars(layer).clear()
            vars(layer).update(attributes)
        return extra
