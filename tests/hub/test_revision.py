import shutil

import pytest

import fairgrid
from fairgrid.errors import InputError
from fairgrid.suite.checksums import write_checksums
from fairgrid.suite.revision import check_revision
from hub.users import SubprocessRunner

REPO = "zhangdw/minigrid"


@pytest.fixture(scope="module")
def clean_download(hub, published_commits, tmp_path_factory):
    return SubprocessRunner(tmp_path_factory.mktemp("reader"), hub.url).download(
        REPO, published_commits[0], "--local-dir", "a"
    )


@pytest.fixture(params=["with a listing", "as older clients leave it"])
def download(request, clean_download, tmp_path):
    directory = shutil.copytree(clean_download, tmp_path / "download")
    if request.param != "with a listing":
        shutil.rmtree(directory / ".cache/huggingface/trees")
    return directory


def test_card_verification_command_checks_the_revision(clean_download, published_commits, tmp_path):
    offline = SubprocessRunner(tmp_path)
    arguments = (clean_download / "code/restore_and_verify.py", "--all", "--revision", published_commits[0])
    output = offline.python(*arguments).stdout
    assert output.count("  OK: ") == 3
    assert f"commit {published_commits[0]}, complete and unmixed" in output
    assert (
        f"not from {published_commits[1]}"
        in offline.python(arguments[0], "--revision", published_commits[1], status=1).stderr
    )


def test_snapshot_in_the_client_cache_verifies(user, published_commits):
    snapshot = user.download(REPO, published_commits[1])
    output = user.python(snapshot / "code/restore_and_verify.py", "--revision", published_commits[1]).stdout
    assert "my-doors" in output
    (snapshot / "preview.png").write_bytes(b"")
    assert "preview.png: content differs" in check_revision(snapshot, published_commits[1])[0]


def test_virtual_environments_and_hidden_files_are_ignored(download, published_commits):
    for name in (".venv/lib/a.py", "env/pyvenv.cfg", "env/bin/python", "code/__pycache__/a.pyc", ".DS_Store"):
        (download / name).parent.mkdir(parents=True, exist_ok=True)
        (download / name).touch()
    assert check_revision(download, f" {published_commits[0][:8].upper()} ") == []
    assert (
        fairgrid.load_suite(download / "fairness/suites/boxes", revision=published_commits[0]).name == "boxes"
    )


@pytest.mark.parametrize("name", ["README.md", "data/boxes/train.parquet"])
@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda path, record: path.write_bytes(path.read_bytes() + b" "), "content differs"),
        (lambda path, record: path.unlink(), "missing"),
        (lambda path, record: (path.unlink(), record.unlink()), "missing"),
        (lambda path, record: record.unlink(), "has no record"),
        (
            lambda path, record: record.write_text("f" * 40 + record.read_text()[40:]),
            "comes from commit ffff",
        ),
        (lambda path, record: record.write_bytes(b""), "comes from commit"),
    ],
)
def test_corruption_is_reported(download, published_commits, name, corrupt, cause):
    corrupt(download / name, download / ".cache/huggingface/download" / f"{name}.metadata")
    (problem,) = check_revision(download, published_commits[0])
    assert problem.startswith(f"{download / name}: {cause}")


def test_regenerated_checksums_do_not_hide_changes(download, published_commits):
    (download / "extra.txt").touch()
    assert check_revision(download, published_commits[0]) == [
        f"{download}/extra.txt: is not part of commit {published_commits[0][:12]}"
    ]
    write_checksums(download, ["extra.txt"])
    assert any(
        "checksums.json: content differs" in problem
        for problem in check_revision(download, published_commits[0])
    )


def test_one_download_over_another_is_mixed(user, download, published_commits):
    user.download(REPO, published_commits[1], "--local-dir", download)
    problems = check_revision(download, published_commits[1])
    first, second = (commit[:12] for commit in published_commits)
    assert f"{download}/data/boxes/train.parquet: comes from commit {first}, not {second}" in problems
    assert check_revision(download, published_commits[0])


def test_branch_name_is_rejected_as_a_revision(clean_download):
    with pytest.raises(InputError, match="must be a commit SHA"):
        check_revision(clean_download, "main")


def test_large_files_that_the_hub_names_by_xet_hash(user, suite_export):
    commit = user.fairgrid("publish", suite_export, "xet/doors").stdout.strip()
    directory = user.download("xet/doors", commit, "--local-dir", "download")
    assert check_revision(directory, commit) == []
    (directory / "preview.png").write_bytes(b"")
    assert "preview.png: content differs" in check_revision(directory, commit)[0]
