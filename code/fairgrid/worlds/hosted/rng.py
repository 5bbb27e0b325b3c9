"""Serializes an env's random generators, and temporarily seeds the global ones."""

import functools
import json
import random
from collections.abc import Collection
from typing import Any, Self

import numpy as np

from fairgrid.worlds.base import encode_canonical_json
from fairgrid.worlds.grid.envs import GLOBALS_LOCK

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_NUMPY: Any = np.random  # its type stubs lack `get_bit_generator` and `set_bit_generator`
_SEED_MULTIPLIER = 0x9E3779B97F4A7C15F39CC0605CEDC835


def _get_kind(generator: Any) -> str:
    if isinstance(generator, np.random.Generator):
        return type(generator.bit_generator).__name__
    return type(generator).__name__


def _make_generator(kind: str, seed: Any) -> Any:
    if kind in _BIT_GENERATORS:
        return np.random.Generator(getattr(np.random, kind)(seed))
    if kind == "RandomState":
        return np.random.RandomState(seed % 2**32)
    return {"Random": random.Random}[kind](seed)


def get_state(generator: Any) -> Any:
    """Return the state of `generator` as built-in types, which `==` can compare."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_legacy = isinstance(generator, np.random.RandomState)
    return _to_builtins(generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state)


def _to_builtins(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _to_builtins(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def set_state(generator: Any, state: Any) -> None:
    """Restore a result of `get_state`, which may have been through JSON."""
    if isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def reseed(generator: Any, seed: int) -> None:
    """Reset `generator` in place to the state of a new one with `seed`."""
    set_state(generator, get_state(_make_generator(_get_kind(generator), seed)))


@functools.cache
def _get_initial_state(kind: str) -> Any:
    return get_state(_make_generator(kind, 0))


def encode_generator(generator: Any) -> tuple[str, str]:
    """Return the kind of `generator` and its JSON state, which is empty if that equals seed 0's."""
    kind, state = _get_kind(generator), get_state(generator)
    return kind, "" if state == _get_initial_state(kind) else encode_canonical_json(state).decode()


def decode_generator(kind: str, state: str) -> Any:
    """Return a new generator from a result of `encode_generator`."""
    generator = _make_generator(kind, 0)
    if state:
        set_state(generator, json.loads(state))
    return generator


class SeededGlobalRng:
    """A context in which `random` and `numpy.random` are seeded from `seed`. It restores them on exit.

    It is entered at every step, so it touches only the generators in `names`. With `detect_draws`, those
    that were used are added to `drawn_names`.
    """

    def __init__(self, names: Collection[str], detect_draws: bool = False) -> None:
        self.seed, self.drawn_names = 0, set[str]()
        self._detect_draws = detect_draws
        self._seeds_python, self._seeds_numpy = "random" in names, "numpy" in names
        self._bit_generator = np.random.PCG64(0)
        self._numpy_state: Any = self._bit_generator.state

    def __enter__(self) -> Self:
        GLOBALS_LOCK.acquire()
        if self._seeds_python:
            self._original_python_state = random.getstate()
            random.seed(self.seed)
            self._python_state = self._detect_draws and random.getstate()
        if self._seeds_numpy:
            self._original_bit_generator = _NUMPY.get_bit_generator()
            self._numpy_state["state"]["state"] = (self.seed + 1) ** 2 * _SEED_MULTIPLIER % 2**128
            self._bit_generator.state = self._numpy_state
            _NUMPY.set_bit_generator(self._bit_generator)
        return self

    def detect_used_generators(self) -> set[str]:
        """Update and return `drawn_names`."""
        if self._seeds_python and random.getstate() != self._python_state:
            self.drawn_names.add("random")
        if self._seeds_numpy and self._bit_generator.state != self._numpy_state:
            self.drawn_names.add("numpy")
        return self.drawn_names

    def __exit__(self, *error: object) -> None:
        if self._detect_draws:
            self.detect_used_generators()
        if self._seeds_python:
            random.setstate(self._original_python_state)
        if self._seeds_numpy:
            _NUMPY.set_bit_generator(self._original_bit_generator)
        GLOBALS_LOCK.release()
