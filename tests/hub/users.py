"""Runs programs in subprocesses as a user would, with access only to the given Hub."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
UNREACHABLE_HUB_URL = "http://127.0.0.1:9"  # a closed port

# Arguments: repository, revision, configs. Prints the rows of each split, all states and some images checked.
STOCK_DATASETS_SCRIPT = """
import hashlib, json, sys
sys.modules["fairgrid"] = None
import datasets
datasets.config.USE_PARQUET_EXPORT = False
repo, revision, *configs = sys.argv[1:]
sizes = {}
for config in [None, *configs]:
    splits = datasets.load_dataset(repo, config, revision=revision)
    sizes[config or "default"] = splits.num_rows
    for rows in splits.values():
        assert type(rows.features["image"]) is datasets.Image
        for row in rows.remove_columns("image").to_list():
            text = json.dumps(row["initial_state"], sort_keys=True, separators=(",", ":"), ensure_ascii=False)
            assert hashlib.sha256(text.encode()).hexdigest() == row["metadata"]["task_id"]
        for row in rows.select(range(0, len(rows), 1 + len(rows) // 20)):
            assert row["image"].mode == "RGB"
            assert hashlib.sha256(row["image"].tobytes()).hexdigest() == row["metadata"]["image_sha256"]
stream = datasets.load_dataset(repo, revision=revision, split="validation", streaming=True)
for row in list(stream)[:2]:
    assert hashlib.sha256(row["image"].tobytes()).hexdigest() == row["metadata"]["image_sha256"]
print(json.dumps(sizes))
"""


class SubprocessRunner:
    def __init__(self, home, hub_url=UNREACHABLE_HUB_URL, python=sys.executable):
        self.home, self.python_path = home, python
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": hub_url,
            "HF_HOME": str(home / "huggingface"),
            "HF_TOKEN": "hf_not_a_real_token",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_UPDATE_CHECK": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }

    def run(self, *command, status=0, cwd=None):
        command = list(map(str, command))
        result = subprocess.run(command, cwd=cwd or self.home, env=self.env, capture_output=True, text=True)
        assert result.returncode == status, f"{command}\n{result.stdout}\n{result.stderr}"
        assert "Traceback" not in result.stderr, result.stderr
        return result

    def python(self, *arguments, **options):
        return self.run(self.python_path, *arguments, **options)

    def fairgrid(self, *arguments, **options):
        return self.python("-m", "fairgrid", *arguments, **options)

    def download(self, repo, revision, *options):
        command = ("download", repo, "--repo-type", "dataset", "--revision", revision, "--quiet", *options)
        return Path(self.python("-m", "huggingface_hub.cli.hf", *command).stdout.strip())


def copy_checkout(destination, *excluded_patterns):
    """Copy the current source files of a release to `destination`."""
    destination.mkdir(exist_ok=True)
    for directory in ("code", "docs", "fairness"):
        shutil.copytree(
            CHECKOUT / directory,
            destination / directory,
            ignore=shutil.ignore_patterns("__pycache__", *excluded_patterns),
        )
    for name in (
        ".gitattributes",
        "CHANGELOG.md",
        "CITATION.cff",
        "constraints.txt",
        "LICENSE",
        "README.md",
        "minigrid.py",
        "pyproject.toml",
        "requirements.txt",
    ):
        shutil.copy(CHECKOUT / name, destination)
    return destination


def read_directory_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}
