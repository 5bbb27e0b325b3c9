"""Which runs are pooled or subtracted, and the intervals and overlaps of their differences."""

import base64
import gzip
import json
import re
import shutil

import pytest

import fairgrid
from fairgrid.reports.differences import compute_comparisons, compute_gaps
from fairgrid.reports.pools import build_pools
from fairgrid.reports.report import score_run
from fairgrid.reports.run_directories import RunDirectoryResult
from fairgrid.suite.audit import audit_suite


def run_oracle(output_directory, **options):
    fairgrid.run_eval(policy="oracle", tasks=2, out=output_directory, **options)
    return output_directory


def update_conditions(run_directory, **conditions):
    path = run_directory / "run.json"
    settings = json.loads(path.read_text())
    settings["conditions"] |= conditions
    path.write_text(json.dumps(settings))


SETTING_PAIRS = {
    "system": ({"prompting": {"system": "Win."}}, {"prompting": {"system": "Lose."}}),
    "tag": ({"prompting": {"tag": "move"}}, {"prompting": {"tag": "answer"}}),
    "kind": ({"prompting": {"stateless": True}}, {"exact": True}),
}


@pytest.mark.parametrize("setting", SETTING_PAIRS)
def test_seeds_with_different_settings_are_separate_methods(tmp_path, setting):
    runs = [
        run_oracle(tmp_path / str(seed), labels={"method": "m", "seed": seed}, **options)
        for seed, options in enumerate(SETTING_PAIRS[setting])
    ]
    methods = fairgrid.report_runs(*runs)["methods"]
    assert [method["seeds"] for method in methods] == [1, 1]
    assert all(method["name"].startswith(f"m ({setting}=") for method in methods)


@pytest.mark.parametrize("labels", [{}, {"method": "m", "seed": 0}])
@pytest.mark.parametrize("setting", SETTING_PAIRS)
def test_gap_requires_equal_settings(tmp_path, setting, labels):
    options, other_options = SETTING_PAIRS[setting]
    train = run_oracle(tmp_path / "train", split="train", labels=labels, **options)
    matching = run_oracle(tmp_path / "matching", labels=labels, **options)
    different = run_oracle(tmp_path / "different", labels=labels, **other_options)
    assert len(fairgrid.report_runs(train, matching)["gaps"]) == 1
    assert fairgrid.report_runs(train, different)["gaps"] == []


@pytest.mark.parametrize(
    ("first", "second", "expected_count"),
    [
        ({"sampling": {"temperature": 1, "seed": 0}}, {"sampling": {"temperature": 1.0, "seed": 1}}, 1),
        ({"sampling": {"temperature": 0}}, {"sampling": {}}, 2),
        ({"policy_input": "own"}, {"policy_input": "prompt"}, 2),
    ],
)
def test_pooling_compares_recorded_conditions(tmp_path, first, second, expected_count):
    runs = [run_oracle(tmp_path / str(seed), labels={"method": "m", "seed": seed}) for seed in range(2)]
    for run, conditions in zip(runs, (first, second), strict=True):
        update_conditions(run, **conditions)
    assert len(fairgrid.report_runs(*runs)["methods"]) == expected_count


def test_trajectory_file_joins_no_variant_if_the_runs_differ(tmp_path):
    runs = [run_oracle(tmp_path / f"m-{seed}") for seed in range(2)]
    update_conditions(runs[0], sampling={"temperature": 0})
    path = shutil.copy(runs[1] / "episodes.jsonl", tmp_path / "m-2.jsonl")
    for paths, expected_seeds in ((runs[0], path), [2]), ((*runs, path), [1, 1, 1]):
        methods = fairgrid.report_runs(*paths, labels="{method}-{seed}")["methods"]
        assert [method["seeds"] for method in methods] == expected_seeds


def test_cross_suite_gap_states_the_overlap(cli, doorkey, tmp_path):
    suite = fairgrid.build_suite(
        tmp_path / "suite", seeds=range(200), validation=20, keep_out=[doorkey], workers=1
    )
    expected = audit_suite(suite, doorkey)
    task_count, scene_count = expected["task"].shared, expected["scene"].shared
    assert task_count > 0
    runs = run_oracle(tmp_path / "source"), tmp_path / "target"
    fairgrid.run_eval(suite, policy="oracle", out=runs[1])
    (row,) = fairgrid.report_rows(*runs, table="gaps")
    assert (row["overlap_tasks"], row["overlap_scenes"], row["overlap_total"]) == (
        task_count,
        scene_count,
        20,
    )
    output = cli("report", *runs, "--html", tmp_path / "page.html").stdout
    description = f"{task_count} of 20 tasks and {scene_count} of their scenes are in doorkey-8x8 train"
    assert description in output and description in (tmp_path / "page.html").read_text()


@pytest.fixture(scope="module")
def exact_runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("exact")
    runs = {epsilon: directory / epsilon for epsilon in ("0.5", "0.49")}
    for epsilon, run in runs.items():
        fairgrid.run_eval(policy=f"epsilon:{epsilon}", tasks=24, exact=True, out=run)
    return runs


def test_exact_run_minus_itself_is_zero(exact_runs):
    (comparison,) = fairgrid.report_runs(exact_runs["0.5"], exact_runs["0.5"])["comparisons"]
    assert comparison["success"] == comparison["reward"] == {"mean": 0, "low": 0, "high": 0}


def test_exact_comparison_resolves_a_small_consistent_difference(exact_runs):
    (comparison,) = fairgrid.report_runs(*exact_runs.values())["comparisons"]
    assert comparison["better"] == 24
    for name in "success", "reward":
        assert 0 < comparison[name]["low"] < comparison[name]["mean"] < comparison[name]["high"] < 0.02


def test_deterministic_exact_policies_that_agree_keep_the_full_interval(tmp_path):
    for action in "left", "right":
        fairgrid.run_eval(
            policy=lambda prompt, action=action: {action: 1.0},
            tasks=12,
            exact=True,
            text_only=True,
            out=tmp_path / action,
        )
    (comparison,) = fairgrid.report_runs(tmp_path / "left", tmp_path / "right")["comparisons"]
    assert comparison["success"]["mean"] == 0 and comparison["success"]["high"] > 0.2


def test_report_grades_credit_of_an_exact_run(cli, tmp_path):
    run = tmp_path / "exact"
    fairgrid.run_eval(policy="epsilon:0.5", tasks=2, exact=True, out=run)
    (grades,) = json.loads(cli("report", run, "--credit", "--json").stdout)["credit"]
    assert grades["targets"] == json.loads(cli("credit", run, "--json").stdout)["targets"]
    assert grades["targets"]["policy"]["methods"]["grpo"]["aim"]


@pytest.mark.parametrize("labelled", [False, True])
def test_runs_on_edited_world_code_are_not_combined(tmp_path, labelled):
    members = []
    for seed, (split, code_sha256) in enumerate([("validation", "a"), ("validation", "b"), ("train", "c")]):
        labels = {"method": "m", "seed": seed} if labelled else {}
        run = RunDirectoryResult(run_oracle(tmp_path / str(seed), split=split, labels=labels), None, None)
        run.metadata["world_sha256"] = code_sha256 * 64
        members.append(score_run(run, str(seed), {}, None))
    pools = build_pools(members)
    assert len({pool.name for pool in pools}) == 3 and compute_gaps(pools) == []
    assert not any(comparison["tasks"] for comparison in compute_comparisons(pools))
    assert f"world code SHA-256 {'a' * 12}" in members[0].entry["setting"]


def test_credentials_of_a_stored_run_reach_no_output(cli, tmp_path):
    secret, run, page = "Zq7Lm2Vx9Rt4Wk8Ns3Hd", tmp_path / "run", tmp_path / "page.html"
    fairgrid.run_eval(
        policy=lambda prompt: f"echo {secret} <action>left</action>",
        prompting={"text_only": True, "history": 1},
        tasks=1,
        labels={"method": "m"},
        out=run,
    )
    update_conditions(run, sampling={"top_p": 0.9, "extra_headers": {"Authorization": f"Bearer {secret}"}})
    for options in ("--html", page), ("--json",), ("--format", "csv"), ("--table", "methods"):
        output = cli("report", run, *options).output
        assert "top_p" in output and secret not in output
    html = page.read_text()
    (chunk,) = re.findall(r'id="task-0-0"[^>]*>([^<]+)<', html)
    episode = gzip.decompress(base64.b64decode(chunk)).decode()
    assert "echo" in episode and secret not in html + episode
