import json
from pathlib import Path

import pytest

import fairgrid
from fairgrid.errors import CheckError, InputError
from fairgrid.hub.export import export_suites
from fairgrid.reports.results_table import build_results_table


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    return fairgrid.build_suite(
        tmp_path_factory.mktemp("results") / "doors", seeds=range(20), validation=6, workers=1
    )


def parse_rows(markdown):
    return [line[2:-2].split(" | ") for line in markdown.splitlines() if line.startswith("| ")][2:]


def test_card_has_the_replayed_scores_and_verifies(cli, suite):
    fairgrid.run_eval(suite, policy="oracle", out="oracle")
    summary = fairgrid.run_eval(suite, policy="epsilon:0.7", rollouts=3, out="noisy")
    options = "--suite", suite.directory, "--results", "noisy", "--results", "oracle", "--workers", 1
    assert cli("export", "hub", *options).exit_code == 0
    assert cli("verify", "hub", "--workers", 1).exit_code == 0
    table = cli("results", "noisy", "oracle").stdout
    assert f"## Results\n\n{table}" in (card := Path("hub/README.md").read_text())
    assert str(suite.directory.parent) not in card
    first, second = parse_rows(table)
    assert first[:4] == ["oracle", "doors", "6 of 6 validation", "1 per task"]
    assert second[0] == "epsilon:0.7" and second[6].startswith(f"{summary['success_rate']:.1%} [")


def test_seeds_are_pooled_at_the_last_step_and_labels_stay_text(suite):
    directories = []
    for step, policy in (10, "oracle"), (2, "random"):
        for seed in range(2):
            labels = {"method": "a|<b>\n[c](d)", "seed": seed, "step": step}
            directories.append(fairgrid.run_eval(suite, policy=policy, tasks=2, labels=labels)["folder"])
    (row,) = parse_rows(build_results_table(*directories).markdown)
    assert (row[0], row[5], row[6][:6]) == (r"a\|\<b\> \[c\](d), step 10", "2", "100.0%")


def test_unrepresentative_runs_are_rejected(suite, doorkey):
    fairgrid.run_eval(suite, policy="oracle", task_ids=suite["validation"].task_ids[:2], out="selected")
    with pytest.raises(InputError, match="not a score of the split"):
        build_results_table("selected")
    fairgrid.run_eval(doorkey, policy="random", tasks=2, out="other")
    with pytest.raises(InputError, match="results has a run of doorkey-8x8"):
        export_suites("hub", suite, results=build_results_table("other"))
    assert not Path("hub").exists()

    Path("other/summary.json").unlink()
    episode = json.loads((log := Path("other/episodes.jsonl")).read_text().splitlines()[0])
    log.write_text(json.dumps(episode))
    with pytest.raises(InputError, match="incomplete"):
        build_results_table("other")
    log.write_text(json.dumps(episode | {"success": not episode["success"]}))
    with pytest.raises(CheckError, match="success is logged as"):
        build_results_table("other")
