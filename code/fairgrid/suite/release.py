"""Release trees (a checkout, an export, or a download of an export) and their root checksums.

`python -m fairgrid.suite.release` regenerates the root checksums of a checkout.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from fairgrid.errors import InputError
from fairgrid.files import read_json
from fairgrid.suite.checksums import CHECKSUMS, check_checksums, write_checksums
from fairgrid.suite.shipped import DATA_DIRECTORY, DEFAULT_SUITE, get_release_root, list_suite_directories

FORMAT = 1
EXPORT = "export.json"
CARD = "README.md"
SCRIPTS = ("code/restore_and_verify.py", "code/minigrid_fairness.py", "code/minigrid_protocol.py")
VERIFIER_FILES = ("requirements.txt", *SCRIPTS)
# An export's checksums list every file in these directories. Extra files elsewhere are harmless.
EXCLUSIVE_DIRECTORIES = (DATA_DIRECTORY, "code/fairgrid")


class ExportManifest(msgspec.Struct):
    """The content of `export.json`, which marks a directory as an export."""

    format: Annotated[int, msgspec.Meta(ge=1, le=FORMAT)]
    default: str  # the config whose files are in `fairness/` itself
    configs: dict[str, dict[str, int]]  # the row count of each split

    @property
    def table_paths(self) -> list[str]:
        """The relative paths of the Parquet files. An empty split has none."""
        return [
            get_table_path(name, split)
            for name, sizes in self.configs.items()
            for split in sizes
            if sizes[split]
        ]

    def get_suite_path(self, config: str) -> str:
        """Return the relative path of the suite directory of `config`."""
        return DATA_DIRECTORY if config == self.default else f"{DATA_DIRECTORY}/suites/{config}"


def get_table_path(config: str, split: str) -> str:
    """Return the relative path of a split's Parquet file in an export."""
    return f"data/{config}/{split}.parquet"


def make_config_name(name: str) -> str:
    """Reduce a suite name to characters that are safe in paths, URLs and `datasets` patterns."""
    return re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-").lower() or "default"


def read_export(root: Path) -> ExportManifest | None:
    """Read the export manifest in `root`, or return None if there is none."""
    return read_json(root / EXPORT, ExportManifest) if (root / EXPORT).exists() else None


def list_release_suites(root: Path) -> dict[str, Path]:
    """Return the suite directories of a release tree by name, with the default suite first."""
    export_manifest = read_export(root)
    return list_suite_directories(root, export_manifest.default if export_manifest else DEFAULT_SUITE)


def list_files(root: Path, directory: str = "") -> list[str]:
    """Return sorted paths relative to `root`, excluding hidden files, bytecode and virtual environments."""
    paths = []
    for parent, subdirectories, files in os.walk(root / directory):
        subdirectories[:] = [
            name
            for name in subdirectories
            if not (name[0] == "." or name == "__pycache__" or Path(parent, name, "pyvenv.cfg").exists())
        ]
        paths += [Path(parent, name).relative_to(root).as_posix() for name in files if name[0] != "."]
    return sorted(paths)


def requires_root_checksums(root: Path) -> bool:
    """Return whether `root` must have root checksums. An installed package and a bare `fairness/` do not."""
    if root == get_release_root():
        return root.parent != Path(__file__).resolve().parents[1]
    return any((root / name).exists() for name in (EXPORT, *SCRIPTS))


def list_checksummed_files(root: Path) -> list[str]:
    """Return the relative paths that the root checksums must list."""
    if (export_manifest := read_export(root)) is None:
        return ["minigrid.py", *VERIFIER_FILES, *list_files(root, DATA_DIRECTORY)]
    exclusive_files = [name for directory in EXCLUSIVE_DIRECTORIES for name in list_files(root, directory)]
    return [EXPORT, CARD, *VERIFIER_FILES, *export_manifest.table_paths, *exclusive_files]


def check_release(root: Path) -> Iterator[str]:
    """Yield an error message for each difference between `root` and its root checksums."""
    try:
        required = list_checksummed_files(root)
    except InputError as error:
        required = []
        yield str(error)
    yield from check_checksums(root, required)


if __name__ == "__main__":
    write_checksums(get_release_root(), list_checksummed_files(get_release_root()))
    print(f"Wrote {get_release_root() / CHECKSUMS}")
