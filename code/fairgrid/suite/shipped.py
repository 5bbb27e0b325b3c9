"""Finds suite directories in the installed package, a checkout or a download."""

from pathlib import Path

DEFAULT_SUITE = "doorkey-8x8"
DATA_DIRECTORY = "fairness"


def get_release_root() -> Path:
    """Return the parent of the shipped `fairness/`: `release/` in a wheel, otherwise the checkout."""
    package_directory = Path(__file__).resolve().parents[1]
    wheel_root = package_directory / "release"
    return wheel_root if wheel_root.is_dir() else package_directory.parents[1]


def list_suite_directories(root: Path, default_name: str) -> dict[str, Path]:
    """Return the suite directories under `root` by name, starting with `fairness/` as `default_name`."""
    others = sorted(path for path in (root / DATA_DIRECTORY / "suites").glob("[!.]*") if path.is_dir())
    return {default_name: root / DATA_DIRECTORY} | {directory.name: directory for directory in others}


def list_shipped_suites() -> dict[str, Path]:
    """Return the directories of the shipped suites by name, with the default suite first."""
    return list_suite_directories(get_release_root(), DEFAULT_SUITE)


def get_shipped_name(directory: Path) -> str | None:
    """Return the name of the shipped suite in `directory`, or None if it is not one."""
    names = {path.resolve(): name for name, path in list_shipped_suites().items()}
    return names.get(directory.resolve())


def find_release_root(directory: Path) -> Path | None:
    """Return the release tree that contains the suite `directory`, or None."""
    directory = directory.resolve()
    if directory.parent.name == "suites":
        directory = directory.parents[1]
    return directory.parent if directory.name == DATA_DIRECTORY else None
