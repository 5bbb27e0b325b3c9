"""The `datasets` builder of any suite."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

import fairgrid
from fairgrid.errors import InputError, MissingDependencyError
from fairgrid.gc_control import disable_gc
from fairgrid.hub.arrow import build_task_table, get_row_schema, make_png_cell
from fairgrid.hub.image import StateImage, image_cell
from fairgrid.suite.release import list_release_suites, make_config_name
from fairgrid.suite.store import Suite
from fairgrid.suite.tasks import compute_sha256

# A shard is what one DataLoader worker streams, and the unit that streaming shuffles.
_SHARD_ROWS = 256


class ContentKeyedBuilder(datasets.ArrowBasedBuilder):
    """A builder whose cache key is a hash of `content`, which must cover everything its rows depend on."""

    def __init__(self, name: str, content: tuple[Any, ...], /, **options: Any) -> None:
        cache_key = compute_sha256(repr((*content, fairgrid.__version__, datasets.__version__)).encode())[:32]
        # `datasets` treats any other builder as a script, and creates a lock file beside its package.
        self.__module__ = "datasets.packaged_modules.arrow.arrow"
        super().__init__(**options | {"dataset_name": name, "hash": cache_key})
        if cache_key not in self.cache_dir:  # otherwise it would serve the rows of another suite
            raise MissingDependencyError(
                f"datasets {datasets.__version__} ignores the hash that identifies cached rows; "
                "install the version in fairgrid's constraints.txt"
            )


class SuiteBuilder(ContentKeyedBuilder):
    """The builder of a suite's non-empty splits. `options` are those of `datasets.DatasetBuilder`."""

    def __init__(self, suite: Suite, lazy: bool = True, **options: Any) -> None:
        self.suite, self.lazy = suite, lazy
        # Reading the splits checks them against the manifest, so the digest describes the current files.
        self.sizes = {name: len(split) for name, split in suite.items()}
        content = suite.digest, lazy, str(get_row_schema(suite.world))
        super().__init__("fairgrid", content, **options | {"config_name": make_config_name(suite.name)})

    def _info(self) -> datasets.DatasetInfo:
        features = datasets.Features.from_arrow_schema(get_row_schema(self.suite.world))
        features["image"] = StateImage() if self.lazy else datasets.Image()
        return datasets.DatasetInfo(f"Frozen tasks of {self.suite.world.protocol}", features=features)

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        return [
            datasets.SplitGenerator(name, {"split": name, "starts": list(range(0, size, _SHARD_ROWS))})
            for name, size in self.sizes.items()
            if size
        ]

    def _generate_tables(self, split: str, starts: Sequence[int]) -> Iterator[tuple[int, pa.Table]]:
        world, tasks = self.suite.world, self.suite[split]
        make_cell, schema = image_cell if self.lazy else make_png_cell, get_row_schema(world)
        for start in starts:
            with disable_gc():
                table = build_task_table(world, tasks[start : start + _SHARD_ROWS], make_cell, schema)
            yield start, table


def make_release_builder(root: Path, config: str | None, **options: Any) -> SuiteBuilder:
    """Return the builder of the suite named `config` in the release tree `root`, or of its default suite."""
    suites = list_release_suites(root)
    if (config := config or next(iter(suites))) not in suites:
        raise InputError(f"{root}: config must be one of {', '.join(suites)}, got {config!r}")
    if options.get("data_dir") or options.get("data_files"):
        raise InputError(
            "data_dir and data_files are not supported; pass a directory to fairgrid.load_dataset"
        )
    return SuiteBuilder(Suite(suites[config], config), **options)
