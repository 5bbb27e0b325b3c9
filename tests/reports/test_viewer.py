"""The page in real browsers."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import fairgrid
from fairgrid.reports import viewer_data
from reports.browsers import write_page

MARKUP = "</script><img src=x onerror=\"document.title='ran'\"><b>bold</b> {{ 7 * 7 }} é"
STORED_PROBE = Path(__file__).parents[1] / "evaluation" / "probes" / "stored_probe_v1"
LONG_NAME = "qwen2.5-vl-7b-instruct-grpo-doorkey-lr1e-6-checkpoint-"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("pages")


@pytest.fixture(scope="module")
def pair(directory, solutions, run_scripted):
    """`<i>first` plays two tasks twice: a win after two invalid replies, then a loss. `second` wins one."""
    replies = [
        reply for _, win in solutions[:2] for reply in (*win[:3], MARKUP, "", *win[3:], *["left"] * 64)
    ]
    first = run_scripted(directory / "pair" / "<i>first", replies, tasks=2, rollouts=2)
    return write_page(
        directory / "pair", first, run_scripted(directory / "pair" / "second", solutions[0][1], tasks=1)
    )


def test_lost_value_is_found_and_model_text_stays_text(tab, pair, solutions):
    task, win = solutions[0]
    tab.open(f"{pair}#task={task[:8]}")
    assert tab.get_text("#verdict") == "Optimal."
    tab.click("#next-loss")
    assert tab.get_text("#action") == "Step 4: invalid reply"
    assert tab.get_text("#verdict").startswith(f"Lost 0.014 of value. Best: {win[3]}")
    assert tab.get_text("#reply") == MARKUP
    assert tab.evaluate("document.title") == "<i>first, second · fairgrid report"
    assert tab.get_texts("img, #reply *, .name i") == []
    tab.click("#forward")
    assert (tab.get_text("#reply"), tab.get_text("#detail")[:8]) == ("(an empty reply)", "Invalid:")


def test_switching_runs_keeps_the_task_and_restores_the_position(tab, pair, solutions):
    (shared, _), (own, _) = solutions[:2]
    tab.open(pair)
    tab.set_value("#filter", "lost")
    tab.set_value("#search", own[:6])
    tab.set_value("#step", 10)
    position = tab.get_text("#title"), tab.get_text("#action")
    assert position[0].startswith(f"Task {own[:12]}, rollout 1") and position[1] == "Step 10: left"
    tab.set_value("#run", "second")
    assert (tab.get_text("#absent"), tab.get_text("#action")) == (
        f"Task {own[:12]} was not played in this run.",
        "",
    )
    tab.go_back()
    assert (tab.get_text("#title"), tab.get_text("#action")) == position

    tab.set_value("#search", shared[:6])
    tab.set_value("#step", 40)
    tab.set_value("#run", "second")  # which won this task, so the filter does not list it
    assert shared[:12] in tab.get_text("#title") and tab.get_text("#outcome").startswith("Won")
    assert tab.get_text("#tasks") == "No such episodes."
    tab.set_value("#step", 2)
    tab.set_value("#run", "<i>first")
    assert "rollout 1" in tab.get_text("#title") and tab.get_text("#action") == "Step 40: left"


def test_url_restores_the_step(tab, pair, solutions):
    tab.open(pair)
    tab.click("#tasks div:last-child button:last-child")
    for _ in range(9):
        tab.press("ArrowRight")
    title = tab.get_text("#title")
    tab.open(tab.evaluate("location.href"))
    assert (tab.get_text("#title"), tab.get_text("#action")) == (title, "Step 10: left")

    tab.evaluate(
        "[...Array(300).keys()].forEach(n => document.getElementById(n % 3 ? 'back' : 'forward').click())"
    )
    tab.set_value("#step", 33)
    tab.wait_until("location.hash.includes('step=33')")  # though browsers refuse so many quick changes


@pytest.mark.parametrize(
    ("fragment", "selector", "expected"),
    [
        ("run=gone", "#absent", "This report has no such run."),
        ("task=ffffffff", "#absent", "Task ffffffff was not played in this run."),
        ("run=second&step=9999&rollout=7&filter=constructor", "#action", "The end"),
        ("run=second&step=-4&rollout=x", "#verdict", "Optimal."),
    ],
)
def test_invalid_route_falls_back(tab, pair, fragment, selector, expected):
    tab.open(f"{pair}#{fragment}")
    assert tab.get_text(selector) == expected


def test_the_keys_work_from_a_menu_and_the_list_is_one_tab_stop(tab, pair):
    tab.open(pair)
    tab.set_value("#filter", "won")
    tab.press("ArrowRight")
    assert (tab.evaluate_on("#filter", "node.value"), tab.get_text("#action")[:7]) == ("won", "Step 2:")
    tab.press("l")
    assert (tab.evaluate_on("#filter", "node.value"), tab.get_text("#action")[:7]) == ("won", "Step 4:")
    tab.press("P")
    tab.wait_until("document.getElementById('step').value > 4")
    tab.press("p")
    assert tab.get_text("#play") == "Play"

    before = tab.get_text("#title")
    tab.evaluate_on("#search", "node.focus()")
    tab.press("Tab")
    tab.press("ArrowDown")
    assert tab.get_text("#title") != before
    tab.press("ArrowUp")
    assert tab.get_text("#title") == before
    tab.press("Tab")
    assert tab.evaluate("document.activeElement.id") == "back"


def test_two_runs_step_side_by_side(tab, pair, solutions):
    task, win = solutions[0]
    tab.open(f"{pair}#task={task}")
    tab.set_value("#beside", "second")
    tab.set_value("#step", 4)
    assert (tab.get_text("#name"), tab.get_text("#action")) == ("<i>first", "Step 4: invalid reply")
    assert (tab.get_text("#beside-name"), tab.get_text("#beside-action")) == ("second", f"Step 4: {win[3]}")
    assert (tab.get_pixels("#frame") == tab.get_pixels("#beside-frame")).all()
    left, right = (
        tab.evaluate_on(part, "node.getBoundingClientRect().toJSON()") for part in ("#frame", "#beside-frame")
    )
    assert left["right"] <= right["left"] and left["top"] == right["top"]
    tab.set_value("#step", len(win) + 2)
    assert (tab.get_text("#action")[-len(win[-1]) :], tab.get_text("#beside-action")) == (win[-1], "The end")
    tab.open(tab.evaluate("location.href"))
    assert tab.get_text("#beside-action") == "The end"


PROMPTINGS = {
    "board": ("doorkey-8x8", {}),
    "courier": ("robocourier", {"history": 1}),
    "text": ("doorkey-8x8", {"text_only": True, "system_role": False}),
    "egocentric": ("doorkey-8x8", {"view": "egocentric", "history": 2, "shots": 1}),
}


@pytest.fixture(scope="module")
def prompted_page(directory):
    """The page of a run under each prompting, and the prompts that each run's policy got."""
    prompts = {name: [] for name in PROMPTINGS}
    for name, (suite, fields) in PROMPTINGS.items():

        def policy(prompt, received=prompts[name]):
            received.append(prompt)
            return f"<action>{prompt.actions[len(received) % 3]}</action>"

        fairgrid.run_eval(suite, policy=policy, prompting=fields, tasks=1, out=directory / "asked" / name)
    return write_page(directory / "asked", *(directory / "asked" / name for name in PROMPTINGS)), prompts


@pytest.mark.parametrize("name", PROMPTINGS)
def test_the_viewer_shows_exactly_what_the_policy_was_given(tab, prompted_page, name):
    url, prompts = prompted_page
    tab.open(f"{url}#run={name}")
    tab.click("#request summary")
    for step in (1, 6):
        prompt = prompts[name][step - 1]
        tab.set_value("#step", step)
        tab.wait_until("document.querySelector('#request pre')")
        assert tab.get_text("#prompt").removeprefix(f"{prompt.system}\n\n") == prompt.text
        contents = [message["content"] for message in prompt.messages()]
        parts = [[{"text": item}] if isinstance(item, str) else item for item in contents]
        assert tab.get_texts("#request pre") == [
            part["text"].strip() for item in parts for part in item if "text" in part
        ]
        assert len(tab.get_texts("#request canvas")) == len(prompt.images)
        for position, image in enumerate(prompt.images, 1):
            assert np.array_equal(tab.get_pixels(f"#request canvas:nth-of-type({position})"), image)
        assert tab.evaluate_on("#frame", "node.hidden") == (prompt.image is None)
        assert prompt.image is None or np.array_equal(tab.get_pixels("#frame"), prompt.image)
    assert ("knowing the whole board" in tab.get_text("#verdict")) == (name == "egocentric")
    assert bool(tab.get_text("#unseen")) == (name in ("text", "egocentric"))
    assert "may have built its own prompt" in tab.get_text("#caption")


def test_a_reply_with_several_actions_is_shown_at_each(tab, tmp_path, solutions, run_scripted):
    win = solutions[0][1]
    replies = [f"<action>{', '.join(win[start : start + 3])}</action>" for start in range(0, len(win), 3)]
    tab.open(
        write_page(
            tmp_path, run_scripted(tmp_path / "run", replies, tasks=1, prompting={"actions_per_reply": 3})
        )
    )
    tab.set_value("#step", 5)
    assert tab.get_text("#action") == f"Step 5: {win[4]} (action 2 of 3 in this reply)"
    assert tab.get_text("#reply") == replies[1] and "The prompt is at step 4" in tab.get_text("#caption")


def test_small_regret_and_file_credit_are_displayed(tab, tmp_path):
    suite = fairgrid.load_suite("doorkey-16x16")
    task = suite["validation"][0]
    actions = [None, *fairgrid.Oracle(suite).solution(task.initial_state)]
    row = {"task_id": task.task_id, "actions": actions, "credit": [-0.25] + [1] * (len(actions) - 1)}
    (tmp_path / "mine.jsonl").write_text(json.dumps(row))
    tab.open(write_page(tmp_path, tmp_path / "mine.jsonl", suite=suite))
    assert tab.get_text("#verdict").startswith(f"Lost {0.9 / task.initial_state['max_steps']:.2g} of value")
    assert (tab.get_text("#detail"), tab.get_text("#reply")) == ("Credit in the file: -0.25.", "")
    assert "100.0%" in tab.get_text(".credit")


def test_an_exact_run_shows_its_likeliest_path(tab, tmp_path):
    probabilities = {"left": 0.7, "right": 0.3}
    fairgrid.run_eval(policy=lambda prompt: probabilities, exact=True, tasks=2, out=tmp_path / "run")
    tab.open(write_page(tmp_path, tmp_path / "run"))
    assert tab.get_texts("#tasks button") == ["0%", "0%"] and "likeliest path" in tab.get_text("#title")
    assert tab.get_text("#detail") == "Probabilities: left 70%, right 30%."
    assert tab.get_text(".run .badge") == "exact"


def test_empty_run_and_omitted_images_are_reported(tab, tmp_path, monkeypatch):
    monkeypatch.setattr(viewer_data, "MAX_PAGE_IMAGE_BYTES", 2)
    fairgrid.run_eval(policy="oracle", tasks=2, out=tmp_path / "run")
    with pytest.raises(fairgrid.FairgridError):
        fairgrid.run_eval(policy=lambda prompt: None, tasks=2, out=tmp_path / "empty")
    tab.open(write_page(tmp_path, tmp_path / "empty", tmp_path / "run") + "#run=empty")
    assert tab.get_text("[role=alert]").startswith("empty is incomplete. 0 of 2 episodes")
    for key in ("p", "l", "ArrowRight"):
        tab.press(key)
    assert (tab.get_text("#absent"), tab.get_text("#play")) == ("This run has no finished episodes.", "Play")
    tab.set_value("#run", "run")
    assert not tab.get_text("#no-frame")
    tab.click("#tasks div:last-child button")
    assert "left out" in tab.get_text("#no-frame") and tab.get_text("#reply") and not tab.get_text("#prompt")


@pytest.fixture(scope="module")
def many_runs_page(directory):
    """Six checkpoints that played different numbers of tasks, and another suite."""
    runs = [directory / "crowded" / f"{LONG_NAME}{number}000" for number in range(6)]
    for number, run in enumerate(runs):
        fairgrid.run_eval(policy=f"epsilon:0.{number}", tasks=1 + 3 * number, rollouts=2, out=run)
    fairgrid.run_eval("lava-crossing", policy="epsilon:0.1", tasks=9, out=directory / "crowded" / "lava")
    return write_page(directory / "crowded", *runs, directory / "crowded" / "lava")


def test_long_names_are_whole_and_every_chart_has_a_legend(tab, many_runs_page):
    tab.open(f"{many_runs_page}#run={LONG_NAME}4000")
    assert tab.get_text("#name") == f"{LONG_NAME}4000"
    assert len(tab.get_texts(".chart")) == len(tab.get_texts(".legend")) == 3
    assert tab.get_texts("figure .legend .name")[:6] == [f"{LONG_NAME}{number}000" for number in range(6)]
    styles = tab.evaluate_on(
        ".legend",
        "[...node.querySelectorAll('.key')].map(key => getComputedStyle(key.firstChild).strokeDasharray"
        " + key.lastChild.getAttribute('d'))",
    )
    assert len(set(styles)) == 6  # without their colours


def test_strata_are_in_order_and_each_suite_has_its_own_tables(tab, many_runs_page):
    tab.open(many_runs_page)
    tables = tab.evaluate_on(
        "body",
        "Object.fromEntries([...node.querySelectorAll('.strata')].map(section => [section.querySelector('h2')"
        ".textContent, [...section.querySelectorAll('.stratum')].map(cell => cell.textContent)]))",
    )
    assert tables["By wall position doorkey-8x8 validation"] == ["2", "3", "4", "5"]
    assert tables["By shortest length doorkey-8x8 validation"] == ["up to 14", "15-17", "18-19", "over 19"]
    assert tables["By shortest length lava-crossing validation"][0].startswith("up to")


@pytest.mark.parametrize("width", [390, 1024])
def test_no_overflow_on_a_small_screen(tab, many_runs_page, study, width):
    tab.resize(width)
    for url in (f"{many_runs_page}#run={LONG_NAME}1000&beside={LONG_NAME}2000", study):
        tab.open(url)
        assert (
            list_overflowing_elements(tab) == []
            and tab.evaluate("document.documentElement.scrollWidth") <= width
        )


def list_overflowing_elements(tab):
    tab.evaluate_on("body", "node.querySelectorAll('details').forEach(each => each.open = true)")
    return tab.evaluate_on(
        "body",
        "[...node.querySelectorAll('section :is(td, th, b, small, h2, h3, p, select, button, canvas)')]"
        ".filter(each => each.getBoundingClientRect().right >"
        " each.closest('section').getBoundingClientRect().right - 8)"
        ".map(each => each.outerHTML)",
    )


@pytest.fixture(scope="module")
def study(directory):
    """Two seeds at two steps, on both splits at the last, with their credit grades and a probe."""
    runs = []
    for seed, step, split in itertools.product((0, 1), (0, 500), ("validation", "train")):
        if step or split == "validation":
            runs.append(directory / "study" / f"{seed}-{step}-{split}")
            labels = {"method": LONG_NAME, "seed": seed, "step": step}
            policy = "epsilon:0.3" if step else "epsilon:0.7"
            fairgrid.run_eval(
                policy=policy, split=split, tasks=2, rollouts=2, seed=seed, labels=labels, out=runs[-1]
            )
    return write_page(directory / "study", *runs, STORED_PROBE, credit=True)


def test_page_has_methods_curves_gaps_probes_and_grades(tab, study):
    tab.open(study)
    assert tab.get_texts("#methods .name") == [f"{LONG_NAME}, step 500"] * 2
    assert (
        tab.get_texts("#curves .legend") == [LONG_NAME] * 2
        and len(tab.get_texts("#curves path[style*=stroke-opacity]")) == 4
    )
    assert "doorkey-8x8 train minus doorkey-8x8 validation, 2 seeds" in tab.get_text("#gaps")
    assert "accuracy" in tab.get_text(".probe") and "grpo" in tab.get_text(".credit")
    assert "Which way does the agent face?" in tab.get_text(".probe")
    assert "text: The board is given as text" in tab.get_text(".probe")
    assert "2 training seeds" in tab.get_text("#settings") and not tab.get_text(".run")


@pytest.mark.needs("mujoco")
def test_memory_maze_says_what_a_win_means(tab, maze_page):
    tab.open(maze_page)
    outcome = tab.get_text("#outcome")
    assert outcome.startswith("Short of a win") and "human" in outcome and "Lost" not in outcome
    assert "A win here means" in tab.get_text(".run") and "no exact values" in tab.get_text("#legend")


@pytest.fixture(scope="module")
def maze_page(directory):
    task_id = fairgrid.load_suite("memory-maze-9x9")["validation"].task_ids[0]
    (directory / "maze").mkdir()
    (directory / "maze" / "idle.jsonl").write_text(
        json.dumps({"task_id": task_id, "actions": ["noop"] * 1000})
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(viewer_data, "MAX_PAGE_IMAGE_BYTES", 0)
        return write_page(directory / "maze", directory / "maze" / "idle.jsonl", suite="memory-maze-9x9")
