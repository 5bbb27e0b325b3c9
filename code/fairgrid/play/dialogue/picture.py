"""A lazily rendered image."""

import io
import weakref
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fairgrid.worlds.base import Camera, State, World, encode_png

if TYPE_CHECKING:
    from PIL.Image import Image


class _StateHandle:
    __slots__ = ("__weakref__",)


# A `Picture` holds only an opaque handle, so that the state is not reachable from a prompt's attributes.
_RENDER_SOURCES = weakref.WeakKeyDictionary[_StateHandle, tuple[Camera | World, State]]()


class Picture:
    """An immutable image of a prompt, rendered or decoded on access.

    It is thread-safe, and pickles and compares as its PNG. Create one with `Picture.of_png` or
    `Picture.of_frame`, for example to build a `Prompt` for a policy's tests.

    Args:
        png: The bytes of a PNG file.
        frame: A uint8 [height, width, 3] array, instead of `png`.
        handle: Internal: identifies the state to render, instead of `png`.
    """

    __slots__ = ("_frame", "_handle", "_png")

    def __init__(
        self, png: bytes | None = None, frame: np.ndarray | None = None, handle: _StateHandle | None = None
    ) -> None:
        self._png, self._frame, self._handle = png, frame, handle

    @classmethod
    def of_png(cls, png: bytes) -> Self:
        """Wrap an encoded image.

        Args:
            png: The bytes of a PNG file. They are not decoded until `array` or `image` is read.

        Returns:
            A picture whose `png` is those bytes.
        """
        return cls(png)

    @classmethod
    def of_frame(cls, frame: np.ndarray) -> Self:
        """Wrap an array of pixels without copying it.

        Args:
            frame: A uint8 [height, width, 3] array, which the caller must not modify afterwards.

        Returns:
            A picture that is encoded when `png` is first read.
        """
        return cls(None, frame)

    @classmethod
    def _of_state(cls, camera: Camera | World, state: State) -> Self:
        """Return a picture that `camera` renders from `state` on access. `state` must not be modified."""
        _RENDER_SOURCES[handle := _StateHandle()] = camera, state
        return cls(None, None, handle)

    @property
    def png(self) -> bytes:
        """The image as the bytes of a PNG file."""
        if self._png is None:
            if self._handle is None:
                self._png = encode_png(self.array)
            else:
                camera, state = _RENDER_SOURCES[self._handle]
                self._png = camera.encode_png(state)
        return self._png

    @property
    def array(self) -> np.ndarray:
        """The image as a new uint8 [height, width, 3] array."""
        if self._handle is not None:
            camera, state = _RENDER_SOURCES[self._handle]
            return camera.draw(state)
        if self._frame is not None:
            return self._frame.copy()
        from PIL import Image

        return np.array(Image.open(io.BytesIO(self.png)).convert("RGB"))

    @property
    def image(self) -> "Image":
        """The image as a new RGB Pillow image."""
        from PIL import Image

        return Image.fromarray(self.array)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Picture) and self.png == other.png)

    def __hash__(self) -> int:
        return hash(self.png)

    def __reduce__(self) -> tuple[Any, ...]:
        return Picture, (self.png,)

    def __repr__(self) -> str:
        return "<Picture>"
