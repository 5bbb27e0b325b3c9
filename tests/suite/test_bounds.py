"""Inexact tasks, abandoned seeds, and step limits that differ by task."""

import json
import re
import shutil

import pytest

import fairgrid
from fairgrid.suite import build, manifest
from fairgrid.suite.audit import audit_suite
from fairgrid.suite.verify import verify_suite
from suite.generators import InexactSource, InexactWorld
from suite.test_verify import edit_task_rows, rehash_and_verify

SEEDS = range(120)


@pytest.fixture(scope="module")
def inexact_suite(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "make_source", lambda *_: InexactSource())
        patch.setattr(manifest, "load_world", lambda _, config: InexactWorld(config))
        yield fairgrid.build_suite(tmp_path_factory.mktemp("inexact"), "inexact", seeds=SEEDS, workers=2)


def test_seed_statuses_and_bounds_match_the_solver(inexact_suite):
    source, statuses = InexactSource(), inexact_suite.provenance().fates
    tasks = {task.metadata["seed"]: task for task in inexact_suite.candidates}
    assert {seed for seed in SEEDS if statuses[seed] == "g"} == set(SEEDS[::10])
    for seed in (seed for seed in SEEDS if statuses[seed] not in "gd"):
        state = source.generate(seed)
        shortest = len(source.world.solver.solve(state))
        assert statuses[seed] == ("n" if shortest > 22 or shortest + 2 > state["max_steps"] else "c")
        if statuses[seed] == "c":
            keys = "shortest_length", "exact", "lower_bound", "best_length"
            expected = (
                (shortest, True, shortest, shortest) if shortest <= 14 else (None, False, 14, shortest + 2)
            )
            assert tuple(map(tasks[seed].metadata.get, keys)) == expected
    assert (
        inexact_suite.provenance().counts["undecided"]
        and inexact_suite.provenance().counts["abandoned"] == 12
    )


def test_inexact_tasks_are_selected_verified_and_audited(inexact_suite, cli, tmp_path):
    assert {task.exact for task in inexact_suite["validation"]} == {False, True}
    assert inexact_suite.length_boundaries()[-1] > 14
    assert build.reselect_suite(inexact_suite, tmp_path / "again") == inexact_suite
    result = verify_suite(inexact_suite.directory, bfs=True, workers=1)
    assert result.problems == [] and result.inexact == sum(
        not task.exact for task in inexact_suite.candidates
    )
    assert f"{result.inexact} tasks are not exact" in cli("verify", inexact_suite.directory).stdout
    assert json.loads(cli("select", inexact_suite.directory, "--out", tmp_path / "cli", "--json").stdout)[
        "inexact"
    ]
    steps = sum(task.metadata["best_length"] for task in inexact_suite["validation"])
    assert audit_suite(inexact_suite)["solution_states"].total == steps


@pytest.mark.parametrize(
    ("claim", "bfs", "message"),
    [
        (lambda length: {"exact": True}, False, "exact is True, but"),
        (lambda length: {"shortest_length": length}, False, "shortest_length is .* but"),
        (lambda length: {"lower_bound": length + 1}, False, "but the bounds give"),
        (lambda length: {"best_length": length - 1}, False, "best_length is .* but"),
        (lambda length: {"lower_bound": 15}, True, "search proves only 14"),
        (
            lambda length: {"exact": True, "shortest_length": length, "lower_bound": length},
            True,
            "proves only",
        ),
    ],
)
def test_incorrect_length_bound_is_detected(inexact_suite, tmp_path, claim, bfs, message):
    directory = shutil.copytree(inexact_suite.directory, tmp_path / "suite")
    task = next(task for task in inexact_suite["train"] if not task.exact)
    edit_task_rows(
        directory, task.task_id, lambda row: row["metadata"].update(claim(task.metadata["best_length"]))
    )
    assert re.search(rf"candidates.jsonl:\d+: .*{message}", rehash_and_verify(directory, bfs=bfs))
