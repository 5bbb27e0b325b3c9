"""Prompts and replies as dataset columns, in the conversational form that TRL and chat templates take."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pyarrow as pa

from fairgrid.play.dialogue.prompt import Prompt, get_text_key

if TYPE_CHECKING:
    import datasets

# TRL reads `image` as the only image of a row, and treats a dataset with either column as multimodal.
ImageColumn = Literal["image", "images"] | None

_IMAGE_TYPE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_CONTENT_PARTS_TYPE = pa.list_(pa.struct({"type": pa.string(), "text": pa.string()}))


def build_chat_schema(
    image_column: ImageColumn, extra_columns: Mapping[str, pa.DataType], metadata: Any
) -> pa.Schema:
    """Return a schema of `image_column`, `prompt`, `completion` and `extra_columns`, with `metadata`."""
    content_type = _CONTENT_PARTS_TYPE if image_column else pa.string()
    messages = pa.list_(pa.struct({"role": pa.string(), "content": content_type}))
    image_columns: dict[str, pa.DataType] = {}
    if image_column:
        image_columns[image_column] = _IMAGE_TYPE if image_column == "image" else pa.list_(_IMAGE_TYPE)
    # Declaring only the image feature lets each version of `datasets` infer the other features.
    image = {"_type": "Image", "mode": "RGB"}
    features = {name: image if name == "image" else [image] for name in image_columns}
    entries = {"huggingface": {"info": {"features": features}}, "fairgrid": metadata}
    columns = {**image_columns, "prompt": messages, "completion": messages, **extra_columns}
    return pa.schema(columns, {key: json.dumps(value) for key, value in entries.items()})


def build_chat_features(schema: pa.Schema, lazy: bool) -> "datasets.Features":
    """Return the features of `schema`. With `lazy`, the image column may hold states to render."""
    import datasets  # deferred, because writing Parquet does not need it

    from fairgrid.hub.image import StateImage

    features = datasets.Features.from_arrow_schema(schema)
    if lazy and "image" in features:
        features["image"] = StateImage()
    if lazy and "images" in features:
        features = datasets.Features(features | {"images": [StateImage()]})
    return features


def _build_messages(image_column: ImageColumn, prompt: Prompt, reply: str) -> dict[str, Any]:
    messages = [*prompt.messages("transformers"), {"role": "assistant", "content": reply}]
    if image_column:
        for message in messages:
            if isinstance(message["content"], str):
                message["content"] = [{"type": "text", "text": message["content"]}]
    return {"prompt": messages[:-1], "completion": messages[-1:]}


def build_chat_row(image_column: ImageColumn, prompt: Prompt, reply: str, cells: list[Any]) -> dict[str, Any]:
    """Return the image, `prompt` and `completion` values of a row. `cells` encode `prompt.pictures`."""
    images = {image_column: cells[0] if image_column == "image" else cells} if image_column else {}
    return images | _build_messages(image_column, prompt, reply)


def build_chat_columns(
    schema: pa.Schema,
    image_column: ImageColumn,
    prompts: Sequence[Prompt],
    replies: Sequence[str],
    images: Sequence[Sequence[bytes]],
) -> dict[str, pa.Array]:
    """Return the columns of `build_chat_row` for many rows. `images` has the bytes of each row's cells."""
    # Rows that differ only in their images are common, so each distinct text is converted once.
    index_by_text: dict[tuple[Any, ...], int] = {}
    indices, rows = [], list[dict[str, Any]]()
    for prompt, reply in zip(prompts, replies, strict=True):
        indices.append(index := index_by_text.setdefault((get_text_key(prompt), reply), len(rows)))
        if index == len(rows):
            rows.append(_build_messages(image_column, prompt, reply))
    columns = {
        name: pa.array([row[name] for row in rows], schema.field(name).type).take(
            pa.array(indices, pa.int32())
        )
        for name in ("prompt", "completion")
    }
    if image_column:
        cells = _build_image_array(list(itertools.chain.from_iterable(images)))
        offsets = np.cumsum([0, *map(len, images)], dtype=np.int32)
        columns[image_column] = cells if image_column == "image" else pa.ListArray.from_arrays(offsets, cells)
    return columns


def _build_image_array(images: Sequence[bytes]) -> pa.Array:
    """Convert `images` with one copy. `pa.array` grows its buffer repeatedly, and is several times slower."""
    offsets = pa.py_buffer(np.cumsum([0, *map(len, images)], dtype=np.int64))
    buffers = [None, offsets, pa.py_buffer(b"".join(images))]
    contents = pa.Array.from_buffers(pa.large_binary(), len(images), buffers).cast(pa.binary())
    return pa.StructArray.from_arrays(
        [contents, pa.nulls(len(images), pa.string())], fields=list(_IMAGE_TYPE)
    )
