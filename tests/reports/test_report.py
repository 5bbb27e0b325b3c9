import codecs
import hashlib
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from scipy import stats

import fairgrid
from evaluation.runs.run_helpers import read_json_lines, read_summary
from fairgrid.evaluation.runs.run import run_eval
from fairgrid.evaluation.runs.tasks import select_task_ids
from fairgrid.reports.report import report_runs
from fairgrid.reports.scores import estimate_pass_at_k

STORED_RUN = Path(__file__).parents[1] / "evaluation" / "runs" / "stored_run_v1"
EXAMPLE = Path(__file__).parents[2] / "examples" / "text_policy.py"


@pytest.fixture(scope="module")
def scripted(doorkey, tmp_path_factory):
    """Four rollouts of five tasks: a shortest win, a win after two invalid replies, only the key, nothing."""
    script = []
    for task_id in select_task_ids(doorkey["validation"], 5):
        win = [doorkey.world.actions[action] for action in doorkey.reference_solutions()[task_id]]
        key = win[: win.index("pickup") + 1]
        script += [*win, "?", "?", *win, *key, *["left"] * (128 - len(key))]
    directory, replies = tmp_path_factory.mktemp("scripted"), iter(script)
    run_eval(policy=lambda prompt: next(replies), tasks=5, rollouts=4, out=directory)
    return directory


@pytest.fixture
def run_copy(scripted, tmp_path):
    return Path(shutil.copytree(scripted, tmp_path / "copy"))


def write_episodes(directory, episodes):
    (directory / "episodes.jsonl").write_text("".join(json.dumps(item) + "\n" for item in episodes))


def test_estimates_of_a_scripted_run(cli, doorkey, scripted):
    (run,) = json.loads(cli("report", scripted, "--json").stdout)["runs"]
    lengths = np.array(
        [doorkey.task(item["task_id"]).metadata["shortest_length"] for item in read_json_lines(scripted)]
    )
    assert {name: estimate["mean"] for name, estimate in run["estimates"].items()} == pytest.approx(
        {
            "success": 0.5,
            "reward": (1 - 0.9 * (lengths.mean() + 1) / 64) / 2,
            "steps": (lengths.mean() + 1 + 64) / 2,
            "steps_over_optimal": 1,
            "regret": 1 - 0.9 * lengths.mean() / 64 - (1 - 0.9 * (lengths.mean() + 1) / 64) / 2,
            "invalid_rate": 2 / (2 * lengths.mean() + 2 + 128),
        }
    )
    assert run["optimal_reward"] == pytest.approx(1 - 0.9 * lengths.mean() / 64)
    assert {item["k"]: item["mean"] for item in run["pass_at_k"]} == pytest.approx({1: 0.5, 2: 5 / 6, 4: 1})
    assert [(item["stage"], item["mean"]) for item in run["funnel"]] == [
        ("key", 0.75),
        ("door", 0.5),
        ("goal", 0.5),
    ]
    bins = {"up to 14": (0, 14), "15-17": (14, 17), "18-19": (17, 19), "over 19": (19, 64)}
    expected = {name: ((low < lengths) & (lengths <= high)).sum() for name, (low, high) in bins.items()}
    actual = {row["value"]: row["episodes"] for row in run["strata"] if row["by"] == "shortest_length"}
    assert actual == {name: count for name, count in expected.items() if count}
    assert sum(row["episodes"] for row in run["strata"]) == 3 * 20


def test_the_terminal_shows_each_part(cli, scripted, run_copy):
    result = cli("report", scripted, run_copy)
    assert result.exit_code == 0
    for part in (
        "20 episodes of 5 validation tasks",
        "50.0%  ",
        "pass@4",
        "reached door",
        "wall position",
        "+0.0%",
    ):
        assert part in result.stdout


@pytest.mark.parametrize(
    ("rollouts", "successes", "k"), [(5, 0, 2), (5, 1, 1), (6, 2, 3), (4, 3, 2), (4, 4, 4)]
)
def test_pass_at_k_is_the_fraction_of_subsets_with_a_success(rollouts, successes, k):
    subsets = itertools.combinations(np.arange(rollouts) < successes, k)
    assert estimate_pass_at_k(rollouts, successes, k) == pytest.approx(
        np.mean([any(subset) for subset in subsets])
    )


def test_rollouts_and_split_groups_count_once(tmp_path):
    run_eval(policy="oracle", rollouts=2, out=tmp_path)
    (run,) = report_runs(tmp_path)["runs"]
    assert (run["episodes"], run["tasks"], run["clusters"]) == (512, 256, 242)
    independent = stats.binomtest(242, 242).proportion_ci().low
    assert independent - 0.002 < run["estimates"]["success"]["low"] < independent


def test_a_held_out_layout_counts_once_and_a_moved_suite_is_found(cli, tmp_path):
    fairgrid.build_suite(tmp_path / "suite", seeds=range(150), holdout="layout")
    run_eval(tmp_path / "suite", policy="oracle", out=tmp_path / "run")
    suite = fairgrid.load_suite((tmp_path / "suite").rename(tmp_path / "moved"))
    layouts = {
        (task.metadata["wall_position"], task.metadata["door_position"]) for task in suite["validation"]
    }
    for options in ([], ["--suite", "doorkey-8x8"]):
        result = cli("report", tmp_path / "run", *options)
        assert result.exit_code == 2 and "name it with --suite" in result.stderr
    (run,) = report_runs(tmp_path / "run", suite=tmp_path / "moved")["runs"]
    assert (run["cluster_unit"], run["clusters"]) == ("layout", len(layouts)) and len(layouts) < run["tasks"]


def test_reward_interval_allows_for_negative_returns(tmp_path):
    run_eval("robocourier", policy="oracle", tasks=10, out=tmp_path)
    estimates = report_runs(tmp_path)["runs"][0]["estimates"]
    min_success, empty_battery_return = estimates["success"]["low"], -8
    with_losses = min_success * estimates["reward"]["mean"] + (1 - min_success) * empty_battery_return
    assert estimates["reward"]["low"] < with_losses


def test_a_comparison_uses_only_shared_tasks(scripted, tmp_path):
    run_eval(policy="oracle", tasks=9, out=tmp_path)
    report = report_runs(scripted, tmp_path)
    (pair,), baseline = report["comparisons"], report["runs"][0]
    assert (pair["tasks"], pair["better"], pair["worse"], pair["success"]["mean"]) == (5, 5, 0, 0.5)
    assert pair["reward"]["mean"] == pytest.approx(baseline["optimal_reward"] - baseline["mean_reward"])
    assert pair["success"]["low"] < 0.5 < pair["success"]["high"]


def test_paired_interval_is_narrower_than_unpaired(tmp_path):
    run_eval(policy=f"{EXAMPLE}:careless", text_only=True, tasks=60, out=tmp_path)
    report = report_runs(tmp_path, tmp_path)
    own, paired = report["runs"][0]["estimates"]["success"], report["comparisons"][0]["success"]
    assert paired["mean"] == 0 and 0 < paired["high"] - paired["low"] < own["high"] - own["low"]


def test_the_example_policy_wins_from_the_prompt_alone(tmp_path):
    assert run_eval(policy=f"{EXAMPLE}:careful", text_only=True, tasks=20, out=tmp_path)["success_rate"] == 1


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        (lambda item: {"reward": item["reward"] + 1e-6}, 1, "reward is logged as"),
        (lambda item: {"success": False}, 1, "success is logged as False"),
        (lambda item: {"invalid": 0}, 1, "invalid is logged as 0"),
        (lambda item: {"steps": 3}, 1, "steps is logged as 3"),
        (lambda item: {"metrics": {"battery": 1}}, 1, "battery is logged as"),
        (lambda item: {"replies": ["left", *item["replies"][1:]]}, 1, "action 1 is logged as None"),
        (lambda item: {"cut_off": [2]}, 1, "action 3 is logged as"),
        (lambda item: {"actions": []}, 1, "the number of actions"),
        (lambda item: {"actions": [], "replies": [], "steps": 0, "invalid": 0}, 1, "has not ended"),
        (
            lambda item: {name: item[name] * 2 for name in ("actions", "replies", "steps", "invalid")},
            1,
            "the replay ends after",
        ),
        (lambda item: {"rollout": 0}, 2, "is already at"),
        (lambda item: {"rollout": 4}, 2, "not part of this run"),
        (lambda item: {"task_id": "0" * 64}, 2, "not part of this run"),
        (lambda item: {"suite_digest": "0"}, 2, "another suite"),
        (lambda item: {"format": 3}, 2, "format"),
        (lambda item: {"reward": "high"}, 2, "reward"),
    ],
)
def test_replay_mismatch_reports_the_line(cli, run_copy, change, status, message):
    episodes = read_json_lines(run_copy)
    episodes[1] |= change(episodes[1])
    write_episodes(run_copy, episodes)
    result = cli("report", run_copy, "--html", run_copy / "page.html")
    assert (result.exit_code, result.stdout, (run_copy / "page.html").exists()) == (status, "", False)
    assert "episodes.jsonl:2: " in result.stderr and message in result.stderr


def test_summary_that_mismatches_the_log_fails(cli, run_copy):
    claimed = read_summary(run_copy)
    (run_copy / "summary.json").write_text(json.dumps(claimed | {"success_rate": 0.9}))
    result = cli("report", run_copy)
    assert result.exit_code == 1 and "success_rate is logged as 0.9" in result.stderr

    (run_copy / "summary.json").write_text(json.dumps(claimed))
    write_episodes(run_copy, [item for item in read_json_lines(run_copy) if item["success"]])
    result = cli("report", run_copy)
    assert result.exit_code == 1 and "episodes is logged as 20" in result.stderr


def test_log_with_bom_crlf_and_reordered_lines_is_read(scripted, run_copy):
    reordered = (json.dumps(item, sort_keys=True).encode() for item in reversed(read_json_lines(run_copy)))
    (run_copy / "episodes.jsonl").write_bytes(codecs.BOM_UTF8 + b"\r\n\r\n".join(reordered))
    ignored_keys = {"name": "", "folder": ""}
    assert report_runs(run_copy)["runs"][0] | ignored_keys == report_runs(scripted)["runs"][0] | ignored_keys


def test_only_the_last_line_may_be_truncated(cli, run_copy):
    (run_copy / "summary.json").unlink()
    log = (run_copy / "episodes.jsonl").read_bytes()
    (run_copy / "episodes.jsonl").write_bytes(log[:-9])
    (run,) = report_runs(run_copy)["runs"]
    assert (run["episodes"], run["complete"], run["final_success_range"]) == (19, False, [0.5, 0.55])
    (run_copy / "episodes.jsonl").write_bytes(log[:40] + b"\n" + log[:-9])
    assert "episodes.jsonl:1: not UTF-8 JSON" in cli("report", run_copy).stderr


def test_non_run_directory_and_newer_format_are_rejected(cli, run_copy, tmp_path):
    assert "not a run directory" in cli("report", tmp_path).stderr
    (run_copy / "run.json").write_text('{"format": 3}')
    assert "upgrade fairgrid" in cli("report", run_copy).stderr


def test_a_stored_run_of_format_1_still_opens():
    (run,) = report_runs(STORED_RUN)["runs"]
    assert (run["complete"], run["episodes"], run["success_rate"], run["cut_off_replies"]) == (
        True,
        4,
        0.75,
        2,
    )
    assert run["mean_reward"] == pytest.approx(read_summary(STORED_RUN)["mean_reward"])


def test_invalid_replies_are_counted_by_cause_in_old_logs_too(cli, scripted):
    assert report_runs(scripted)["runs"][0]["invalid_causes"] == {"no_action": 10}
    assert report_runs(STORED_RUN)["runs"][0]["invalid_causes"]["cut_off"] == 2
    assert "10 turns" in cli("report", scripted).stdout


def test_the_setting_line_names_what_changes_a_score_and_no_path(tmp_path):
    prompting = fairgrid.Prompting(text_only=True, system="Be brief.", tag="move", history=1)
    run_eval(policy=f"{EXAMPLE}:careful", prompting=prompting, tasks=1, seed=5, out=tmp_path)
    (run,) = report_runs(tmp_path)["runs"]
    hashes = (hashlib.sha256(content).hexdigest() for content in (b"Be brief.", EXAMPLE.read_bytes()))
    for part in (
        f"fairgrid {fairgrid.__version__}; suite doorkey-8x8",
        *(digest[:12] for digest in (run["suite_digest"], *hashes)),
        "1 of 256 validation tasks, 1 rollout each",
        "fairgrid-text-v1+history1+own-system (grammar 3, tag move",
        "seed 5",
    ):
        assert part in run["setting"]
    assert "/" not in run["setting"]
    assert "grammar 1" in report_runs(STORED_RUN)["runs"][0]["setting"]


def test_the_citation_is_of_this_version():
    citation = yaml.safe_load((EXAMPLE.parents[1] / "CITATION.cff").read_text())
    assert citation["version"] == fairgrid.__version__


def test_html_overwrites_only_a_report(cli, tmp_path):
    for _ in range(2):
        assert cli("report", STORED_RUN, "--html", tmp_path / "page.html").exit_code == 0
    (tmp_path / "page.html").write_text("mine")
    assert cli("report", STORED_RUN, "--html", tmp_path / "page.html").exit_code == 2
    assert (tmp_path / "page.html").read_text() == "mine"
