import itertools
import json
import shutil

import pytest

from hub.stand_in import ATTRIBUTES
from hub.users import STOCK_DATASETS_SCRIPT, read_directory_files

REPO = "zhangdw/minigrid"


def list_changed_paths(hub, repo):
    """The paths that each commit after the first adds, modifies or deletes."""
    return [
        {path for path in before.keys() | after.keys() if before.get(path) != after.get(path)}
        for before, after in itertools.pairwise(hub.repos[repo].values())
    ]


def test_commits_have_at_most_100_files_and_the_checksums_go_last(hub, published_commits):
    changes = dict(zip(list(hub.repos[REPO])[1:], list_changed_paths(hub, REPO), strict=True))
    assert max(map(len, changes.values())) == 100
    for path in "README.md", "export.json", "checksums.json":
        assert [commit for commit, paths in changes.items() if path in paths] == published_commits


def test_interrupted_publish_resumes(hub, user, published_commits, release_export):
    repo = "me/interrupted"
    partial_tree = list(hub.repos[REPO].values())[2]
    assert "checksums.json" not in partial_tree
    hub.commit(repo, partial_tree)
    user.fairgrid("publish", release_export, repo)
    assert hub.get_commit(repo)[1] == hub.get_commit(REPO, published_commits[0])[1]


def test_printed_commit_holds_the_export(hub, published_commits, release_export, suite_export):
    assert hub.private[REPO]
    for commit, directory in zip(published_commits, (release_export, suite_export), strict=True):
        assert hub.get_commit(REPO, commit)[1] == read_directory_files(directory) | {
            ".gitattributes": b"* -text\n" + ATTRIBUTES
        }


def test_stock_datasets_loads_every_config(user, published_commits, small_suites):
    sizes = json.loads(
        user.python("-c", STOCK_DATASETS_SCRIPT, REPO, published_commits[0], "boxes", "courier").stdout
    )
    expected = {
        name: {key: len(split) for key, split in suite.items() if split}
        for name, suite in small_suites.items()
    }
    assert sizes == {"default": expected.pop("doorkey"), **expected}


def test_publishing_again_changes_nothing(hub, user, published_commits, suite_export):
    assert (
        json.loads(user.fairgrid("publish", suite_export, REPO, "--json").stdout)["revision"]
        == published_commits[1]
    )
    assert hub.get_commit(REPO)[0] == published_commits[1]


def test_only_listed_files_are_sent(hub, user, suite_export):
    directory = shutil.copytree(suite_export, user.home / "export")
    (directory / "secret.txt").write_text("mine")
    user.fairgrid("publish", directory, "me/listed", "--public")
    assert hub.get_commit("me/listed")[1].keys() == read_directory_files(suite_export).keys() | {
        ".gitattributes"
    }
    assert not hub.private["me/listed"]


def test_foreign_files_are_preserved_and_the_result_verifies(hub, user, cli, release_export, suite_export):
    edited = "data/boxes/train.parquet"
    foreign_files = {
        "notes.txt": b"theirs",
        "code/mine.py": b"pass",
        edited: b"edited",
        "README.md": b"a new card",
    }
    hub.commit("me/shared", read_directory_files(release_export) | foreign_files)
    assert "README.md" in user.fairgrid("publish", suite_export, "me/shared", status=2).stderr
    assert len(hub.repos["me/shared"]) == 1
    commit = user.fairgrid("publish", suite_export, "me/shared", "--overwrite").stdout.strip()
    assert hub.get_commit("me/shared")[1] == foreign_files | read_directory_files(suite_export) | {
        ".gitattributes": b"* -text\n"
    }
    directory = user.download("me/shared", commit, "--local-dir", "download")
    assert cli("verify", directory, "--revision", commit).exit_code == 0


@pytest.mark.parametrize("name", ["blocked.py", "fairness/old.jsonl"])
def test_file_that_would_break_the_dataset_is_reported_and_left(hub, user, suite_export, name):
    repo = f"owner{len(name)}/blocked"
    hub.commit(repo, {name: b"theirs", "checksums.json": json.dumps({name: ""}).encode()})
    assert name in user.fairgrid("publish", suite_export, repo, "--overwrite", status=2).stderr
    assert len(hub.repos[repo]) == 1


def test_files_that_the_hub_ignored_are_reported(hub, user, suite_export):
    hub.commit("me/ignoring", {".gitignore": b"data/*"})
    assert "train.parquet" in user.fairgrid("publish", suite_export, "me/ignoring", status=1).stderr


def test_bad_input_sends_nothing(hub, user, suite_export, small_suites):
    directory = shutil.copytree(suite_export, user.home / "export")
    assert "OWNER/NAME" in user.fairgrid("publish", directory, "bad", status=2).stderr
    assert (
        "not an export"
        in user.fairgrid("publish", small_suites["boxes"].directory, "me/bad", status=2).stderr
    )
    (directory / "data/my-doors/train.parquet").write_bytes(b"")
    assert "train.parquet" in user.fairgrid("publish", directory, "me/bad", status=1).stderr
    assert "me/bad" not in hub.repos


def test_http_error_is_one_line_without_the_token(hub, user, suite_export, monkeypatch):
    monkeypatch.setattr(hub, "is_down", True)
    error = user.fairgrid("publish", suite_export, "me/refused", status=2).stderr
    assert error.startswith("error: me/refused: ")
    assert error.count("\n") == 1
    assert user.env["HF_TOKEN"] not in error
