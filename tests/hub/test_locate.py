import json

import pytest

import fairgrid
from fairgrid.errors import CheckError, InputError

LOAD = """
import json, sys, fairgrid
results = []
for name, revision in json.loads(sys.argv[1]):
    try:
        suite = fairgrid.load_suite(name, revision=revision)
        results.append([suite.name, suite.digest])
    except fairgrid.FairgridError as error:
        results.append(str(error))
print(json.dumps(results))
"""
REPO = "zhangdw/minigrid"


def load_suites(user, *names):
    return json.loads(user.python("-c", LOAD, json.dumps(names)).stdout)


def test_hub_id_gives_that_revision_or_an_error(hub, user, published_commits, small_suites, monkeypatch):
    first, second = published_commits
    doorkey, boxes = small_suites["doorkey"].digest, small_suites["boxes"].digest
    *good, removed_config, unknown_revision, unknown_repo = load_suites(
        user,
        *[(REPO, first), (f"{REPO}:doorkey-8x8", first.upper()), (f"{REPO}:Boxes", first), (REPO, "main")],
        *[(f"{REPO}:boxes", second), (REPO, "f" * 40), ("no/body", "main")],
    )
    assert good == [
        ["doorkey-8x8", doorkey],
        ["doorkey-8x8", doorkey],
        ["boxes", boxes],
        ["my-doors", doorkey],
    ]
    assert "config must be one of my-doors, got 'boxes'" in removed_config
    assert "RevisionNotFound" in unknown_revision
    assert "RepositoryNotFound" in unknown_repo
    assert not list(user.home.rglob("*.py"))

    monkeypatch.setattr(hub, "is_down", True)
    cached, *failures = load_suites(
        user, (f"{REPO}:boxes", first), (f"{REPO}:courier", first), (REPO, "main"), (REPO, "e" * 40)
    )
    assert cached == ["boxes", boxes]
    assert all(failure.startswith(f"{REPO} at ") for failure in failures)


def test_hub_id_works_for_datasets_and_commands(user, published_commits):
    commit = published_commits[0]
    program = f"import fairgrid; print(fairgrid.load_dataset('{REPO}:courier', revision='{commit}').num_rows)"
    assert "'validation': 4" in user.python("-c", program).stdout
    assert (
        "+ 4 validation"
        in user.fairgrid("verify", f"{REPO}:courier", "--revision", published_commits[0]).stdout
    )


def test_mistyped_directory_is_not_looked_up_on_the_hub():
    with pytest.raises(InputError, match=r"no such directory.*needs a revision"):
        fairgrid.load_suite("suites/mine")


def test_revision_is_never_ignored(small_suites):
    for suite in ("doorkey-8x8", small_suites["boxes"].directory):
        with pytest.raises(CheckError, match="cannot check the revision"):
            fairgrid.load_suite(suite, revision="a" * 40)


def test_local_suites_need_no_hugging_face_package(user, checkout):
    program = """
import sys, fairgrid
from fairgrid.hub.verify import verify_release
fairgrid.make("doorkey-8x8")
assert not verify_release(sys.argv[1], workers=1).problems
print(sorted({"datasets", "huggingface_hub", "pyarrow"} & sys.modules.keys()))
"""
    assert user.python("-c", program, checkout).stdout.endswith("[]\n")
