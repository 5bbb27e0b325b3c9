"""Materializes lazy columns as plain ones wherever rows are saved, converted, cast or joined.

`datasets` has no feature hook for those operations, and each returns a plain `Dataset`, so a subclass would
be lost. Their methods are therefore wrapped, once the first lazy column exists in the process. The wrappers
are plain functions, so methods still pickle, copy and hash, and rows with no lazy column are unaffected.
"""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pyarrow as pa

# `concatenate_datasets` and `interleave_datasets` are imported by name, so we wrap what they call.
_JOIN_FUNCTIONS = (
    "_concatenate_map_style_datasets",
    "_concatenate_iterable_datasets",
    "_interleave_map_style_datasets",
    "_interleave_iterable_datasets",
)
_LAZY_CONVERSIONS = {"to_iterable_dataset", "to_tf_dataset"}


class LazyFeature(ABC):
    """A feature whose cells only fairgrid can decode."""

    @abstractmethod
    def materialize_feature(self) -> Any:
        """Return the equivalent standard feature of `datasets`."""

    @abstractmethod
    def materialize_cell(self, cell: Any) -> Any:
        """Convert `cell` to a cell of the standard feature."""


def _materialize_feature(feature: Any) -> Any:
    """Replace the lazy features in `feature`, including those nested in lists and dicts."""
    if isinstance(feature, LazyFeature):
        return feature.materialize_feature()
    if isinstance(feature, dict):
        return {name: _materialize_feature(inner) for name, inner in feature.items()}
    if isinstance(feature, list):
        return list(map(_materialize_feature, feature))
    if hasattr(feature, "feature"):
        return dataclasses.replace(feature, feature=_materialize_feature(feature.feature))
    return feature


def _is_lazy(feature: Any) -> bool:
    if isinstance(feature, dict | list):
        return any(map(_is_lazy, feature.values() if isinstance(feature, dict) else feature))
    return isinstance(feature, LazyFeature) or (hasattr(feature, "feature") and _is_lazy(feature.feature))


def _materialize_value(feature: Any, value: Any) -> Any:
    if value is None or not _is_lazy(feature):
        return value
    if isinstance(feature, LazyFeature):
        return feature.materialize_cell(value)
    inner = feature[0] if isinstance(feature, list) else getattr(feature, "feature", feature)
    if isinstance(value, list):
        return [_materialize_value(inner, item) for item in value]
    return {name: _materialize_value(inner[name], item) for name, item in value.items()}


def _materialize_table(table: pa.Table, lazy: dict[str, Any]) -> pa.Table:
    for name, feature in lazy.items():
        index, column = table.column_names.index(name), table[name]
        values = [_materialize_value(feature, value) for value in column.to_pylist()]
        table = table.set_column(index, name, pa.array(values, column.type))
    return table


def _materialize_dataset(dataset: Any, target_features: Any = None) -> Any:
    """Materialize the lazy columns of `dataset`, except those that are also lazy in `target_features`."""
    import datasets

    if isinstance(dataset, dict):
        return type(dataset)({split: _materialize_dataset(part) for split, part in dataset.items()})
    lazy = {
        name: feature
        for name, feature in (dataset.features or {}).items()
        if _is_lazy(feature) and not _is_lazy((target_features or {}).get(name))
    }
    if not lazy:
        return dataset
    features = datasets.Features(dataset.features | _materialize_feature(lazy))
    options = {"batched": True, "features": features, "fn_kwargs": {"lazy": lazy}}
    materialized = dataset.with_format("arrow").map(_materialize_table, **options)
    if isinstance(dataset, datasets.IterableDataset):
        return materialized.with_format(dataset._formatting and dataset._formatting.format_type)
    if not len(dataset):  # `map` returns an empty dataset unchanged
        materialized = datasets.Dataset(features.arrow_schema.empty_table(), split=dataset.split)
    format_options = dict(dataset.format)
    return materialized.with_format(**format_options.pop("format_kwargs"), **format_options)


# Each function below takes the arguments of the call that it intercepts, and returns the first argument to
# use in that call.


def _prepare_export(dataset: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _materialize_dataset(dataset)


def _prepare_join(parts: Iterable[Any], /, *args: Any, **kwargs: Any) -> list[Any]:
    return list(map(_materialize_dataset, parts))


def _prepare_iter(dataset: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_arrow = dataset._formatting and dataset._formatting.format_type == "arrow"
    return _materialize_dataset(dataset) if is_arrow else dataset


def _prepare_decode(dataset: Any, /, enable: bool = True, *args: Any, **kwargs: Any) -> Any:
    return dataset if enable else _materialize_dataset(dataset)


def _prepare_cast(dataset: Any, /, features: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
    return _materialize_dataset(dataset, features)


def _prepare_cast_column(dataset: Any, /, column: str, feature: Any, *args: Any, **kwargs: Any) -> Any:
    return _materialize_dataset(dataset, dataset.features | {column: feature})


def _prepare_map(
    dataset: Any, /, function: Any = None, *args: Any, features: Any = None, **kwargs: Any
) -> Any:
    if features is None or function is _materialize_table:
        return dataset
    return _materialize_dataset(dataset, dataset.features | features)  # a removed column need not be rendered


def _contains_lazy_column(value: Any) -> bool:
    """Return whether a dataset, or any dataset in a dict, list or tuple, has a lazy column."""
    if isinstance(value, dict | list | tuple):
        return any(map(_contains_lazy_column, value.values() if isinstance(value, dict) else value))
    return _is_lazy(getattr(value, "features", None))


def _wrap_function(function: Callable[..., Any], prepare: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if args and _contains_lazy_column(args[0]):
            return function(prepare(*args, **kwargs), *args[1:], **kwargs)
        return function(*args, **kwargs)

    return wrapper


@functools.cache
def install_wrappers() -> None:
    """Wrap the functions of `datasets` that expose stored cells. Later calls do nothing.

    Raises:
        AttributeError: `datasets` lacks one of the functions. Nothing has been wrapped.
    """
    import datasets  # not at the top, since importing it imports this module

    conversions = {
        name for name in vars(datasets.Dataset) if name.startswith("to_") or name == "__arrow_c_stream__"
    } - _LAZY_CONVERSIONS
    # The rest call these: `Dataset.cast` calls `map`, the conversions of an `IterableDataset` call `iter`,
    # and the other methods of a dict of splits call those of each split.
    targets: dict[Any, dict[str, Callable[..., Any]]] = {
        datasets.combine: dict.fromkeys(_JOIN_FUNCTIONS, _prepare_join),
        datasets.Dataset: {
            **dict.fromkeys([*conversions, "save_to_disk", "push_to_hub"], _prepare_export),
            "cast_column": _prepare_cast_column,
            "map": _prepare_map,
        },
        datasets.IterableDataset: {
            "iter": _prepare_iter,
            "decode": _prepare_decode,
            "cast": _prepare_cast,
            "cast_column": _prepare_cast_column,
            "map": _prepare_map,
        },
    }
    for owner in datasets.IterableDataset, datasets.DatasetDict, datasets.IterableDatasetDict:
        if hasattr(owner, "push_to_hub"):  # streams have it from datasets 4.0
            targets.setdefault(owner, {})["push_to_hub"] = _prepare_export
    wrappers = [
        (owner, name, _wrap_function(getattr(owner, name), prepare))
        for owner, functions in targets.items()
        for name, prepare in functions.items()
    ]
    for owner, name, wrapper in wrappers:
        setattr(owner, name, wrapper)
