"""What a reader concludes from the page, in real browsers."""

import io
import json

import numpy as np
import pytest
from PIL import Image

import fairgrid
from reports.browsers import write_page


def get_box(tab, selector):
    return tab.evaluate_on(selector, "node.getBoundingClientRect().toJSON()")


@pytest.fixture(scope="module")
def credit_page(tmp_path_factory, doorkey):
    directory = tmp_path_factory.mktemp("credit")
    episodes = fairgrid.Oracle(doorkey).sample("epsilon:0.5", "validation", rollouts=8)
    (directory / "grades.json").write_text(json.dumps(fairgrid.grade_credit(episodes).summary()))
    return write_page(directory, directory / "grades.json")


def test_biased_methods_are_marked_and_listed_after_unbiased_ones(tab, credit_page):
    tab.open(credit_page)
    names, biased_names = (tab.get_texts(f".gradient-scores {row} .name") for row in ("tr", ".biased"))
    assert {"progress", "changed"} <= set(biased_names) and not {"exact", "rloo"} & set(biased_names)
    assert names[0] == "exact" and names.index("rloo") < names.index("changed")
    assert tab.get_texts(".aim text").count("biased") == tab.get_texts(".bias").count("biased") > 0
    visible_text = tab.get_text(".credit")
    assert "1 is unbiased" in visible_text and "sign agreement" not in visible_text
    tab.click(".credit summary")
    assert "sign agreement" in tab.get_text(".credit")


def test_a_note_names_the_command_of_its_option(tab, tmp_path):
    fairgrid.run_eval(policy="epsilon:0.3", tasks=2, rollouts=2, out=tmp_path / "run")
    tab.open(write_page(tmp_path, tmp_path / "run", credit=True))
    text = tab.get_text(".credit")
    assert text.count("--group-size") == text.count("fairgrid credit --group-size") == 1


@pytest.mark.parametrize(("scheme", "is_dark"), [("light", False), ("dark", True)])
def test_credit_plot_follows_the_theme(tab, credit_page, scheme, is_dark):
    tab.open(credit_page)
    tab.evaluate_on("html", f"node.style.colorScheme = '{scheme}'")
    box = get_box(tab, ".aim svg")
    plot = Image.open(io.BytesIO(tab.screenshot())).crop(
        [box[key] for key in ("left", "top", "right", "bottom")]
    )
    assert (np.median(plot.convert("L")) < 64) == is_dark


@pytest.fixture(scope="module")
def viewer_page(tmp_path_factory):
    """An exact run, the oracle, and a text-only run with a board of 25 columns and long replies."""
    directory = tmp_path_factory.mktemp("viewer")
    fairgrid.run_eval(policy="epsilon:0.75", exact=True, tasks=2, out=directory / "exact")
    fairgrid.run_eval(policy="oracle", tasks=1, out=directory / "oracle")
    reply = "Thinking.\n" * 60 + "<action>left</action>"
    fairgrid.run_eval(
        "multiroom", policy=lambda prompt: reply, tasks=1, text_only=True, out=directory / "text"
    )
    return write_page(directory, *(directory / name for name in ("exact", "oracle", "text")))


def test_an_improbable_win_is_not_shown_as_won(tab, viewer_page):
    tab.open(viewer_page)
    probabilities = tab.get_texts("#tasks button.lost")
    assert len(probabilities) == 2 and all(5 <= int(text[:-1]) < 50 for text in probabilities)
    outcome = tab.get_text("#outcome")
    assert outcome.startswith(f"Success probability {probabilities[0]}") and "Won" not in outcome
    tab.set_value("#filter", "won")
    assert tab.get_text("#tasks") == "No such episodes."


@pytest.mark.parametrize(
    ("fragment", "board"),
    [("run=exact&beside=oracle", "#beside-frame"), ("run=text&beside=text", ".board-row")],
)
def test_actions_and_boards_fit_a_laptop_screen_side_by_side(tab, viewer_page, fragment, board):
    tab.resize(1280, 800)
    tab.open(f"{viewer_page}#{fragment}")
    for selector in ("#action", "#beside-action", "#beside-verdict", board):
        assert 0 < get_box(tab, selector)["top"] < get_box(tab, selector)["bottom"] <= 800


@pytest.mark.parametrize("width", [390, 1280])
def test_a_large_text_board_is_neither_cut_nor_wrapped(tab, viewer_page, width):
    tab.resize(width)
    tab.open(f"{viewer_page}#run=text&beside=text")
    tab.click("#request summary")
    tab.wait_until("document.querySelector('#request .board-row')")
    for selector in ("#prompt", "#request pre:last-child"):
        rows = tab.evaluate_on(
            selector,
            "[...node.querySelectorAll('.board-row')].map(row => row.getBoundingClientRect().toJSON())",
        )
        box = get_box(tab, selector)
        assert len(rows) == 25
        assert all(row["right"] < box["right"] and row["height"] < 18 for row in rows)
        assert rows[-1]["bottom"] < box["bottom"]


def test_text_only_captions_name_no_image(tab, viewer_page):
    tab.open(f"{viewer_page}#run=text")
    assert tab.get_text("#caption").endswith("as text only:")
    assert not any(word in tab.get_text(".pane") for word in ("picture", "image", "not in the prompt"))


def test_each_reply_starts_scrolled_to_its_top(tab, viewer_page):
    tab.open(f"{viewer_page}#run=text")
    assert tab.evaluate_on("#reply", "(node.scrollTop = 200, node.scrollTop)") == 200
    tab.press("ArrowRight")
    assert tab.evaluate_on("#reply", "node.scrollTop") == 0


def test_methods_show_invalid_replies_and_a_better_earlier_checkpoint(tab, tmp_path, solutions, run_scripted):
    for step, replies in enumerate((solutions[0][1], ["no action"] * 64)):
        labels = {"method": "collapsing", "step": step}
        run_scripted(tmp_path / str(step), replies, tasks=1, labels=labels)
    tab.open(write_page(tmp_path, tmp_path / "0", tmp_path / "1"))
    assert tab.get_text("#methods [data-title='invalid replies'] b") == "100.0%"
    assert tab.get_text("#methods .peak") == "success was 100.0% at step 0"
    assert tab.get_text("#checkpoints [data-title=success] b") == "100.0%"
    assert tab.get_text("#name") == "1"  # the viewer opens on the last checkpoint
