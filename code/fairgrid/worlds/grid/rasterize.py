"""Runs MiniGrid's drawing code on all pixels of a tile at once.

MiniGrid's `fill_coords` calls a shape's predicate once per pixel. Here the same predicate receives arrays of
coordinates. At a comparison with mixed results, the pixels are partitioned and each part is evaluated again.
"""

import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np
from minigrid.utils.rendering import fill_coords

Predicate = Callable[[Any, Any], Any]

# Array and scalar arithmetic may round differently, so operands this close are compared by a scalar call.
_TIE_TOLERANCE = 1e-5
_PROBE_SHAPE = 9, 7, 3


class _DivergenceError(Exception):
    """A comparison's result differs between pixels. A pixel in neither mask is a tie."""

    def __init__(self, is_less: np.ndarray, is_greater: np.ndarray) -> None:
        self.is_less, self.is_greater = is_less, is_greater


def _make_operator(function: Callable[[Any, Any], Any]) -> Callable[["_PixelValues", Any], Any]:
    def apply_operator(self: "_PixelValues", other: Any) -> Any:
        if isinstance(other, np.ndarray):  # NumPy then applies the operator to each component of the vector
            return NotImplemented
        return _PixelValues(function(self.values, other.values if type(other) is _PixelValues else other))

    return apply_operator


class _PixelValues:
    """A number that has one value per pixel."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    __add__ = __radd__ = _make_operator(operator.add)
    __mul__ = __rmul__ = _make_operator(operator.mul)
    __sub__, __rsub__ = _make_operator(operator.sub), _make_operator(lambda right, left: left - right)

    def sqrt(self) -> "_PixelValues":  # called by `np.linalg.norm`
        return _PixelValues(np.sqrt(self.values))

    def __lt__(self, other: Any) -> bool:
        difference = (self - other).values
        is_less, is_greater = difference < -_TIE_TOLERANCE, difference > _TIE_TOLERANCE
        if not (is_less.all() or is_greater.all()):
            raise _DivergenceError(is_less, is_greater)
        return bool(is_less[0])

    def __gt__(self, other: Any) -> bool:
        return not self.__lt__(other)

    def _reject_operation(self, *operands: Any) -> bool:
        raise TypeError("only ordering comparisons are vectorized")

    __le__, __ge__ = __lt__, __gt__  # ties never return
    __eq__ = __bool__ = _reject_operation
    __hash__ = None  # type: ignore[assignment]


def _compute_mask(predicate: Predicate, height: int, width: int) -> np.ndarray:
    """Return `predicate(x, y)` at the centre of each pixel."""
    ys, xs = np.repeat((np.arange(height) + 0.5) / height, width), np.tile(np.arange(width) + 0.5, height)
    xs /= width
    mask, pending = np.zeros(height * width, bool), [np.arange(height * width)]
    while pending:
        indexes = pending.pop()
        try:
            mask[indexes] = predicate(_PixelValues(xs[indexes]), _PixelValues(ys[indexes]))
            continue
        except _DivergenceError as error:
            pending += [indexes[part] for part in (error.is_less, error.is_greater) if part.any()]
            indexes = indexes[~(error.is_less | error.is_greater)]
        except (TypeError, AttributeError):  # an operation that `_PixelValues` lacks
            pass
        mask[indexes] = list(map(predicate, xs[indexes].tolist(), ys[indexes].tolist()))
    return mask.reshape(height, width)


def fill_shape(image: np.ndarray, predicate: Predicate, colour: Any) -> np.ndarray:
    """Equivalent to MiniGrid's `fill_coords`, which is called instead if they differ on a small image."""
    actual = np.ones(_PROBE_SHAPE, image.dtype)
    expected = fill_coords(actual.copy(), predicate, colour)
    actual[_compute_mask(predicate, *actual.shape[:2])] = colour
    if not np.array_equal(actual, expected):
        return fill_coords(image, predicate, colour)
    image[_compute_mask(predicate, *image.shape[:2])] = colour
    return image


def vectorize_drawing(function: Any) -> Any:
    """Return a copy of MiniGrid's `function` that calls `fill_shape`. MiniGrid itself is not modified."""
    if getattr(function, "__globals__", {}).get("fill_coords") is not fill_coords:
        return function
    namespace = function.__globals__ | {"fill_coords": fill_shape}
    return FunctionType(function.__code__, namespace, None, function.__defaults__, function.__closure__)
