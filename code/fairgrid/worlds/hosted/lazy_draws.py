"""Defers uniform draws, so that a test such as `random() < 0.0` leaves the generator untouched."""

import functools
import operator
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from fairgrid.worlds.grid.envs import GLOBALS_LOCK
from fairgrid.worlds.hosted.rng import GENERATORS

_FUNCTION_NAMES = ("random", "rand", "random_sample", "uniform")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")


class _LazyDraw:
    """A uniform sample from [low, high), drawn only when a result depends on its value."""

    __array_ufunc__ = None  # NumPy scalars then defer to the reflected operators

    def __init__(self, draw: Callable[[], float], low: float, high: float) -> None:
        self.get_value, self._low, self._high = functools.cache(draw), low, high
        self.was_compared = False

    def __lt__(self, threshold: Any) -> Any:
        self.was_compared = True
        if isinstance(threshold, int | float | np.number) and not self._low < threshold < self._high:
            return bool(threshold >= self._high)
        return self.get_value() < threshold

    def __gt__(self, threshold: Any) -> Any:
        return self.__lt__(threshold) ^ True

    __le__, __ge__ = __lt__, __gt__  # equality has probability 0


def _forward_operator(name: str, function: Callable[..., Any]) -> None:
    setattr(_LazyDraw, f"__{name}__", lambda self, *operands: function(self.get_value(), *operands))


for _name in (*_ARITHMETIC, "eq", "ne", "neg", "abs"):
    _forward_operator(_name, getattr(operator, _name))
for _name in _ARITHMETIC:
    _forward_operator(f"r{_name}", lambda value, other, name=_name: getattr(operator, name)(other, value))
for _function in (float, int, bool, round, format, repr):
    _forward_operator(_function.__name__, _function)


def _defer_function(function: Callable[..., Any], draws: list[_LazyDraw]) -> Callable[..., Any]:
    def draw_lazily(*bounds: Any, **options: Any) -> Any:
        is_interval = function.__name__ == "uniform" and len(bounds) == 2 and all(map(np.isscalar, bounds))
        low, high = bounds if is_interval else (0.0, 1.0)
        if options or (bounds and not is_interval) or low >= high:
            return function(*bounds, **options)
        draws.append(_LazyDraw(functools.partial(function, *bounds), low, high))
        return draws[-1]

    return draw_lazily


class _GeneratorProxy:
    def __init__(self, generator: Any, draws: list[_LazyDraw]) -> None:
        self._generator, self._draws = generator, draws

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._generator, name)
        return _defer_function(attribute, self._draws) if name in _FUNCTION_NAMES else attribute


@contextmanager
def defer_draws(layers: Sequence[Any]) -> Iterator[None]:
    """Make uniform draws lazy for one step. A draw that is needed advances its generator as usual.

    Args:
        layers: The env and its wrappers. Their generators are replaced, and so are the global functions.
    """
    draws: list[_LazyDraw] = []
    with GLOBALS_LOCK:
        replacements: list[tuple[dict[str, Any], str, Any, Any]] = [
            (vars(layer), name, value, _GeneratorProxy(value, draws))
            for layer in layers
            for name, value in vars(layer).items()
            if type(value) in GENERATORS
        ]
        replacements += [
            (namespace, name, namespace[name], _defer_function(namespace[name], draws))
            for namespace in (vars(random), vars(np.random))
            for name in _FUNCTION_NAMES
            if name in namespace
        ]
        for namespace, name, _, replacement in replacements:
            namespace[name] = replacement
        try:
            yield
        finally:
            for namespace, name, original, replacement in replacements:
                if namespace.get(name) is replacement:
                    namespace[name] = original
            for draw in draws:
                if not draw.was_compared:  # it may have been returned or stored
                    draw.get_value()
