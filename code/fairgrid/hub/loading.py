"""Loads a suite as a Hugging Face dataset."""

import os
from typing import Any

import datasets

from fairgrid.errors import InputError
from fairgrid.hub.builder import SuiteBuilder
from fairgrid.suite.locate import SuiteLike, load_suite
from fairgrid.suite.manifest import SPLITS
from fairgrid.suite.shipped import DEFAULT_SUITE


def load_dataset(
    suite: SuiteLike = DEFAULT_SUITE,
    *,
    split: str | None = None,
    revision: str | None = None,
    streaming: bool = False,
    lazy: bool = True,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Any:
    """Load a suite as a Hugging Face dataset.

    Args:
        suite: A shipped name, a directory, a loaded suite, or with `revision` a Hub id.
        split: "train", "validation" or a slice such as "train[:10]". The default is both splits.
        revision: The commit, branch or tag of a Hub id. For a directory, the commit that it was downloaded
            from.
        streaming: Whether to return an `IterableDataset` and cache no rows.
        lazy: Whether to render `image` on access, and encode PNGs only when rows are saved, converted, cast
            or joined. If False, it is a plain `datasets.Image` column.
        cache_dir: The directory for prepared rows. The default is the cache of `datasets`.

    Returns:
        The type that `datasets.load_dataset` returns for the same arguments.

    Raises:
        InputError: The suite or the split does not exist, or a file of the suite has been modified.
    """
    builder = SuiteBuilder(load_suite(suite, revision=revision), lazy, cache_dir=cache_dir)
    if not streaming:
        builder.download_and_prepare()
    if split is None:
        dict_type = datasets.IterableDatasetDict if streaming else datasets.DatasetDict
        return dict_type({name: _load_split(builder, name, streaming) for name in SPLITS})
    return _load_split(builder, split, streaming)


def _load_split(builder: SuiteBuilder, split: str, streaming: bool) -> Any:
    if builder.sizes.get(str(split)) == 0:
        features = builder.info.features
        if streaming:
            return datasets.IterableDataset.from_generator(list, features)
        return datasets.Dataset(features.arrow_schema.empty_table(), builder.info, split)
    try:
        return builder.as_streaming_dataset(split) if streaming else builder.as_dataset(split)
    except ValueError as error:
        raise InputError(f"split {split!r}: {error}") from error
