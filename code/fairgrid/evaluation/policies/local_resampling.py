"""A fast equivalent of a LLaVA processor whose only spatial operation is a nearest-neighbour resize.

The processor of `train --new-model` is one. Calling it costs several times that model's forward pass.
"""

from collections.abc import Callable, Sequence
from typing import Any

import cachetools
import numpy as np
import torch
import transformers
from PIL import Image

from fairgrid.play.dialogue.picture import Picture
from fairgrid.play.dialogue.prompt import Prompt

_MAX_CACHED_BYTES, _MAX_CACHED_TOKENS = 2**27, 2**22


def is_resampling_processor(processor: Any) -> bool:
    """Return whether each output pixel of `processor` is a function of one input pixel, at a fixed size."""
    if type(processor) is not transformers.LlavaProcessor:
        return False
    images = processor.image_processor
    return bool(
        type(images).__name__ in ("CLIPImageProcessor", "CLIPImageProcessorPil")
        and images.do_resize
        and images.resample == Image.Resampling.NEAREST
        and images.size.height
        and not (images.do_center_crop or images.do_pad)
    )


class ResamplingEncoder:
    """Looks up tokens by text and pixel values by colour. Every table is measured from the processor."""

    def __init__(self, processor: Any, encode: Callable[[list[Prompt], list[str]], dict[str, Any]]) -> None:
        self._image_processor, self._encode = processor.image_processor, encode
        self._pad_token_id = processor.tokenizer.pad_token_id
        self._token_ids = cachetools.LRUCache[str, np.ndarray](_MAX_CACHED_TOKENS, len)
        self._pixels = cachetools.LRUCache[bytes, np.ndarray](
            _MAX_CACHED_BYTES, lambda array: 2 * array.nbytes
        )
        self._source_indexes: dict[tuple[int, ...], np.ndarray] = {}
        levels = np.arange(256, dtype=np.uint8).reshape(16, 16, 1).repeat(3, axis=2)
        self._values = self._process(levels, do_resize=False).reshape(3, 256)  # by channel and level

    def encode(self, prompts: Sequence[Prompt], texts: Sequence[str]) -> dict[str, Any]:
        """Return the processor's left-padded batch for `prompts`, whose rendered `texts` are given."""
        rows = list(map(self._get_token_ids, prompts, texts))
        input_ids = np.full((len(rows), max(map(len, rows))), self._pad_token_id)
        attention_mask = np.zeros_like(input_ids)
        for index, row in enumerate(rows):
            input_ids[index, -len(row) :], attention_mask[index, -len(row) :] = row, 1
        pixels = np.stack([self._get_pixels(picture) for prompt in prompts for picture in prompt.pictures])
        pixel_values = np.stack([self._values[channel].take(pixels[..., channel]) for channel in range(3)], 1)
        arrays = {"input_ids": input_ids, "attention_mask": attention_mask, "pixel_values": pixel_values}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _get_token_ids(self, prompt: Prompt, text: str) -> np.ndarray:
        if (token_ids := self._token_ids.get(text)) is None:
            token_ids = self._token_ids[text] = self._encode([prompt], [text])["input_ids"][0].numpy()
        return token_ids

    def _get_pixels(self, picture: Picture) -> np.ndarray:
        if (pixels := self._pixels.get(picture.png)) is None:
            frame = picture.array
            pixels = self._pixels[picture.png] = frame.reshape(-1, 3).take(
                self._get_source_indexes(frame.shape), 0
            )
        return pixels

    def _get_source_indexes(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return, for each output pixel, the flat index of its source: the resize of an image of indexes."""
        if shape not in self._source_indexes:
            shifts = np.array([0, 8, 16])
            indexes = np.arange(shape[0] * shape[1]).reshape(*shape[:2], 1)
            resized = self._process(
                (indexes >> shifts).astype(np.uint8), do_rescale=False, do_normalize=False
            )
            self._source_indexes[shape] = (resized.transpose(1, 2, 0).astype(np.int64) << shifts).sum(2)
        return self._source_indexes[shape]

    def _process(self, frame: np.ndarray, **options: Any) -> np.ndarray:
        outputs = self._image_processor(Image.fromarray(frame), return_tensors="pt", **options)
        return outputs["pixel_values"][0].numpy()
