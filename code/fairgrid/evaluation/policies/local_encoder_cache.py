"""An LRU cache for a frozen vision encoder. The images of a grid world repeat the same patches often."""

import functools
import hashlib
from typing import Any

import cachetools
import torch
from torch.utils import _pytree as pytree

# Encoders that process each row of their batch (an image, or a crop of one) independently.
_ROW_WISE_ENCODERS = ("idefics3_vision", "smolvlm_vision", "siglip_vision_model", "clip_vision_model")
_MAX_CACHED_BYTES = 2**29
_MAX_BATCH_PIXELS = 2**20  # on a CPU, larger batches only take more memory


class CachedEncoderForward:
    """Replaces `encoder.forward` until `uninstall`, and encodes each distinct row once."""

    def __init__(self, encoder: Any) -> None:
        self._encoder, self._forward = encoder, encoder.forward
        self._outputs = cachetools.LRUCache[bytes, list[Any]](_MAX_CACHED_BYTES, _count_bytes)
        self._output_structure: Any = None
        encoder.forward = functools.wraps(encoder.forward)(functools.partial(self._encode))

    def clear(self) -> None:
        """Discard the cached outputs."""
        self._outputs.clear()

    def uninstall(self) -> None:
        """Restore the encoder's own `forward`."""
        del self._encoder.forward

    def _encode(self, pixel_values: torch.Tensor, **options: Any) -> Any:
        batched = {"pixel_values": pixel_values} | {
            name: value for name, value in options.items() if torch.is_tensor(value)
        }
        keys = [_hash_tensors(tensors) for tensors in zip(*batched.values(), strict=True)]
        outputs = {key: self._outputs[key] for key in keys if key in self._outputs}
        new_rows = list({key: row for row, key in enumerate(keys) if key not in outputs}.values())
        batch_size = max(1, _MAX_BATCH_PIXELS // pixel_values.shape[-2:].numel())
        for start in range(0, len(new_rows), batch_size):
            rows = new_rows[start : start + batch_size]
            output = self._forward(**options | {name: value[rows] for name, value in batched.items()})
            leaves, self._output_structure = pytree.tree_flatten(output)
            for index, row in enumerate(rows):
                row_leaves = [None if leaf is None else leaf[index].clone() for leaf in leaves]
                outputs[keys[row]] = self._outputs[keys[row]] = row_leaves
        columns = zip(*map(outputs.__getitem__, keys), strict=True)
        stacked = [None if column[0] is None else torch.stack(column) for column in columns]
        return pytree.tree_unflatten(stacked, self._output_structure)


def cache_encoder_outputs(network: Any) -> CachedEncoderForward | None:
    """Install a cache on the vision encoder of `network`, if its architecture allows one."""
    encoder = network.get_encoder(modality="image")
    return CachedEncoderForward(encoder) if encoder.config.model_type in _ROW_WISE_ENCODERS else None


def _count_bytes(leaves: list[Any]) -> int:
    return 2**10 + sum(leaf.nbytes for leaf in leaves if leaf is not None)


def _hash_tensors(tensors: tuple[torch.Tensor, ...]) -> bytes:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(repr(tensor.shape).encode())
        digest.update(get_raw_bytes(tensor))
    return digest.digest()


def get_raw_bytes(tensor: torch.Tensor) -> Any:
    """Return a buffer of the bytes of `tensor`, whatever its dtype."""
    return tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy()
