"""A PIL image that is backed by a NumPy array, and converts back to it without a copy."""

from typing import Any

import numpy as np
import PIL.Image
import pyarrow as pa


class ArrayImage(PIL.Image.Image):
    """An RGB image that, like an opened file, is loaded only when Pillow needs its pixels.

    The NumPy and torch formats of `datasets` call `np.asarray` on each decoded image. Pillow stores four
    bytes for each pixel, so a plain image is repacked twice, which takes much longer than rendering it.

    Loading changes the object's class to `PIL.Image.Image`, so it compares and pickles as a plain image.
    """

    def __init__(self, pixels: np.ndarray) -> None:
        """Copy `pixels`, a uint8 [height, width, 3] array."""
        super().__init__()
        # Arrow's memory pool reuses its pages. `malloc` returns a freed batch of images to the system, and
        # the page faults of the next batch take longer than this copy.
        self._pixels = np.frombuffer(pa.allocate_buffer(pixels.size), np.uint8).reshape(pixels.shape)
        self._pixels[...] = pixels
        self._mode, self._size = "RGB", (pixels.shape[1], pixels.shape[0])

    @property
    def __array_interface__(self) -> dict[str, Any]:
        data = self._pixels.data.toreadonly()  # like the array of a plain image
        return {"version": 3, "shape": self._pixels.shape, "typestr": "|u1", "data": data}

    def load(self) -> Any:
        if (pixels := vars(self).get("_pixels")) is not None:  # None if another thread has loaded it
            image = PIL.Image.new("RGB", self.size, None)  # `fromarray` would zero-fill it first
            image.frombytes(pixels.data)
            self.im = image.im
        return self.load()

    @property
    def im(self) -> Any:
        self.load()
        return self.im

    @im.setter
    def im(self, storage: Any) -> None:
        PIL.Image.Image.im.fset(self, storage)  # type: ignore[attr-defined]
        self.__class__ = PIL.Image.Image  # type: ignore[assignment]
        vars(self).pop("_pixels", None)

    def close(self) -> None:
        self.im = None
        self.close()

    def __eq__(self, other: object) -> bool:
        self.load()
        return self == other

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.load()
        return self.__reduce_ex__(protocol)
