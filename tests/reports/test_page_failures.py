"""The page's failure analysis, factors and differences, in real browsers."""

import json

import pytest

import fairgrid
from fairgrid.evaluation.runs.tasks import select_task_ids
from reports.browsers import write_page

BUDGET = 64


@pytest.fixture(scope="module")
def failures_page(tmp_path_factory, solutions, run_scripted):
    """`a & b` wins one task, spins on two and gives invalid replies on one. `exact` is stochastic."""
    directory = tmp_path_factory.mktemp("failures")
    replies = [*solutions[0][1], *["left"] * BUDGET, *["?"] * BUDGET, *["right"] * BUDGET]
    run_scripted(directory / "a & b", replies, tasks=4)
    fairgrid.run_eval(policy="epsilon:0.75", exact=True, tasks=1, out=directory / "exact")
    return write_page(directory, directory / "a & b", directory / "exact")


def test_a_cause_links_to_its_episodes_at_the_decisive_step(tab, failures_page, solutions):
    task_id, win = solutions[2]
    decisive_step = BUDGET - len(win) + 1  # invalid replies leave the distance unchanged
    tab.open(failures_page)
    assert tab.get_texts(".failures tbody:first-of-type a") == ["cycle", "invalid_reply"]
    assert "lost 3 of 4 episodes" in tab.get_text(".failures")
    link = ".failures a[href$=invalid_reply]"
    for open_link in (lambda: tab.click(link), lambda: tab.open(tab.evaluate_on(link, "node.href"))):
        open_link()
        assert task_id[:12] in tab.get_text("#title") and len(tab.get_texts("#tasks button")) == 1
        assert tab.get_text("#action") == f"Step {decisive_step}: invalid reply · the win was lost here"
        assert 0 < tab.evaluate_on("#action", "node.getBoundingClientRect().top") < 900
    tab.set_value("#step", 1)
    tab.click("#decisive")
    assert tab.get_text("#action").startswith(f"Step {decisive_step}:")


def test_each_episode_of_a_cause_opens_at_its_own_decisive_step(tab, failures_page, solutions):
    tab.open(failures_page)
    tab.set_value("#filter", "cycle")
    assert set(tab.get_texts("#tasks code")) == {solutions[index][0][:8] for index in (1, 3)}
    for row in ("last-child", "first-child"):
        tab.click(f"#tasks div:{row} button")
        assert tab.get_text("#action").endswith("the win was lost here")
        assert tab.get_text("#diagnosis").startswith("Cause: cycle")


def test_an_exact_run_gives_the_probability_of_each_cause(tab, failures_page):
    tab.open(failures_page)
    assert "in expectation" in tab.get_text(".failures tbody:last-of-type")
    cause = tab.get_text(".failures tbody:last-of-type a")
    tab.click(".failures tbody:last-of-type a")
    assert tab.get_text("#name") == "exact"
    assert tab.get_text("#diagnosis").startswith(f"Losses over all paths: {cause} ")


@pytest.mark.parametrize("table", ["by-milestone", "by-action"])
def test_regret_tables_sum_to_the_regret_of_the_run(tab, failures_page, table):
    tab.open(failures_page)
    for index in (1, 2):
        expected = float(tab.get_text(f".run:nth-child({index}) table b"))
        parts = tab.get_texts(f".regret details:nth-of-type({index}) .{table} [data-title=regret]")
        assert sum(map(float, parts)) == pytest.approx(expected, abs=0.0005 * (len(parts) + 1))


def test_only_the_factor_that_loses_is_marked(tab, tmp_path):
    suite = fairgrid.load_suite("doorkey-8x8-shifts")
    solutions, names = suite.reference_solutions(), suite.world.actions
    task_ids = set(select_task_ids(suite["validation"], 7 * 12))
    rows = [
        {"task_id": task.task_id, "actions": ["left"] * BUDGET if factor == "goal" else actions}
        for task in suite["validation"]
        if task.task_id in task_ids and (factor := task.metadata["factor"]) in ("none", "color", "goal")
        for actions in [[names[action] for action in solutions[task.task_id]]]
    ]
    (tmp_path / "log.json").write_text(json.dumps(rows))
    tab.open(write_page(tmp_path, tmp_path / "log.json", suite=suite))
    assert tab.get_texts(".factors a") == ["none", "color", "goal"]
    assert tab.get_texts(".factors [data-title='paired drop'] b") == ["0.0%", "100.0%"]
    assert tab.get_texts(".dropped a") == ["goal"]
    tab.click(".dropped a")
    assert tab.get_texts("#tasks small") == ["factor: goal"] * 12


def test_missing_comparisons_and_reward_gaps_have_a_reason(tab, tmp_path):
    suites = "doorkey-8x8", "robocourier"
    for suite in suites:
        fairgrid.run_eval(suite, policy="oracle", tasks=2, labels={"method": "oracle"}, out=tmp_path / suite)
    tab.open(write_page(tmp_path, *(tmp_path / suite for suite in suites)))
    assert "share no task" in tab.get_text(".paired") and not tab.get_texts(".paired table")
    assert tab.get_text("#gaps [data-title='reward gap']") == "none"
    assert "reward scales differ" in tab.get_text("#gaps")
