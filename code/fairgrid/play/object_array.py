"""Object arrays in a vector env's `info` that Gymnasium's array conversion wrappers accept."""

from types import ModuleType
from typing import Any

import numpy as np
import wrapt


class ObjectArray(np.ndarray):
    """A 1-D array of dtype `object`. DLPack rejects that dtype, so `NumpyToTorch` converts it by element."""

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """Return the results of ufuncs, such as `task_ids == task_id`, as plain arrays or scalars."""
        return np.asarray(array)[()]


def make_object_array(size: int) -> ObjectArray:
    """Return an array of `size` elements, all `None`."""
    return np.full(size, None, object).view(ObjectArray)


def _register_conversion(module: ModuleType) -> None:
    @module.array_conversion.register(ObjectArray)
    def convert_elements(array: ObjectArray, xp: ModuleType, device: Any = None) -> ObjectArray:
        elements = (
            element if isinstance(element, str) else module.array_conversion(element, xp, device)
            for element in array
        )
        return np.fromiter(elements, object, len(array)).view(ObjectArray)


# `array_conversion` is a `singledispatch` function, in a module that needs an optional dependency.
wrapt.register_post_import_hook(_register_conversion, "gymnasium.wrappers.array_conversion")
