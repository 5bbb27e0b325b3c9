"""In-memory checkpoints of an env, much faster to compare and restore than JSON snapshots."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from fairgrid.worlds.hosted import rng

_SEQUENCES = list, deque


class MutableParts(NamedTuple):
    """All objects in an env that can be mutated in place."""

    containers: list[Any]  # lists, sets, deques and dicts, with each object's `__dict__`
    accessors: list[tuple[Callable[[], Any], Callable[[Any], None]]]  # of arrays, slots and closure cells
    generators: list[Any]


class Checkpoint:
    """Shallow copies of `parts`, which detect and undo mutations."""

    def __init__(self, parts: MutableParts) -> None:
        self._parts = parts
        self._containers = [container.copy() for container in parts.containers]
        self._accessor_values = [read() for read, _ in parts.accessors]
        self._generators = [rng.get_state(generator) for generator in parts.generators]

    def accept_changes(self, names: tuple[str, ...]) -> None:
        """Update the checkpoint's copy of the env attributes `names`. The env is the first container."""
        self._containers[0].update({name: self._parts.containers[0][name] for name in names})

    def has_changed(self) -> bool:
        """Return whether anything but a random generator may have changed. False is always exact."""
        parts = self._parts
        try:
            if parts.containers != self._containers:
                return True
            return bool(parts.accessors) and [read() for read, _ in parts.accessors] != self._accessor_values
        except Exception:  # `==` fails only on an object that has been replaced, such as an array
            return True

    def has_drawn(self) -> bool:
        """Return whether one of the env's random generators has advanced."""
        return [rng.get_state(generator) for generator in self._parts.generators] != self._generators

    def restore(self, generators: bool = True) -> None:
        for container, content in zip(self._parts.containers, self._containers, strict=True):
            container.clear()
            if isinstance(container, _SEQUENCES):
                container.extend(content)
            else:
                container.update(content)
        for (_, write), content in zip(self._parts.accessors, self._accessor_values, strict=True):
            write(content)
        if generators:
            for generator, state in zip(self._parts.generators, self._generators, strict=True):
                rng.set_state(generator, state)
