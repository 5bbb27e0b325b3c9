import hashlib
import json
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import datasets
import pytest

import fairgrid
from fairgrid.errors import InputError
from fairgrid.evaluation.probes.probe_set import ProbeSet
from fairgrid.evaluation.probes.summary import read_probe

QUESTIONS = ["facing", "front", "where", "door", "effect", "action"]
STORED_PROBE = Path(__file__).with_name("stored_probe_v1")


@pytest.fixture(scope="module")
def probe_set(doorkey):
    return ProbeSet(doorkey, fairgrid.Prompting(), None, 100, None, None)


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    directory = tmp_path_factory.mktemp("suite")
    return fairgrid.build_suite(
        directory, "MiniGrid-DoorKey-6x6-v0", seeds=range(60), validation=8, workers=1
    )


def index_rows(summary):
    return {(row["question"], row["modality"], row["variant"]): row for row in summary["rows"]}


def test_the_sample_and_its_wording_are_fixed(probe_set, doorkey):
    assert probe_set.question_names == QUESTIONS and len(probe_set.probes) == 6 * 2 * 3 * 100
    assert {probe.case.task_id for probe in probe_set.probes} <= set(doorkey["validation"].task_ids)
    prompts = [(p.build_prompt().system, p.build_prompt().text, p.case.answers) for p in probe_set.probes]
    assert hashlib.sha256(json.dumps(prompts).encode()).hexdigest()[:16] == "07ab7145c6c0436d"


def test_text_of_an_image_prompt_does_not_leak_the_answer(probe_set):
    """Even a policy that knows the best answer to each text of the sample does no better than chance."""
    answers = defaultdict(lambda: defaultdict(Counter))
    for probe in probe_set.probes:
        prompt = probe.build_prompt()
        assert (prompt.picture is None) == (probe.condition.modality == "text")
        if probe.condition.question != "action":
            assert "Facing:" not in prompt.text and prompt.step == 0
            if prompt.picture:
                answers[probe.condition][prompt.system + prompt.text].update(probe.case.answers)
    chance_accuracy = {"facing": 1 / 4, "front": 1 / 5, "where": 0.13, "door": 0.34, "effect": 1 / 2}
    for condition, texts in answers.items():
        assert (
            sum(max(counts.values()) for counts in texts.values()) / 100
            == chance_accuracy[condition.question]
        ), condition


def test_best_actions_are_balanced(probe_set):
    cases = [probe.case for probe in probe_set.probes if probe.condition == ("action", "text", "plain")]
    counts = Counter(name for case in cases for name in case.answers)
    assert len(counts) == 5 and min(counts.values()) >= 20 and max(counts.values()) <= 35
    assert len({json.dumps(case.state) for case in cases}) == 100


def test_scores_of_known_policies(suite, tmp_path):
    def run_rows(name, policy, **options):
        return index_rows(fairgrid.run_probe(suite, policy=policy, n=20, out=tmp_path / name, **options))

    for row in run_rows("oracle", "oracle").values():
        assert row["accuracy"]["low"] < row["accuracy"]["mean"] == 1 and row["invalid_rate"] == 0
        assert (row["value_lost"] or {"mean": 0})["mean"] == 0
    selection = {"ask": "facing, ACTION", "modalities": "picture", "variants": ["plain"]}
    replies = {"east": "<action>East</action>", "left": "<action>go forward</action>"}
    facing, action = run_rows("constant", lambda prompt: replies[prompt.actions[0]], **selection).values()
    assert facing["accuracy"]["mean"] == facing["constant"] == 0.25 and facing["value_lost"] is None
    states = fairgrid.load_probes(suite, n=20, **selection | {"ask": "action"})["state"]
    forward_advantages = [
        advantages["forward"] for advantages in map(fairgrid.Oracle(suite).advantages, states)
    ]
    assert action["value_lost"]["mean"] == pytest.approx(-sum(forward_advantages) / 20)
    assert action["accuracy"]["mean"] == pytest.approx(forward_advantages.count(0) / 20)
    facing, action = run_rows("ambiguous", lambda prompt: "east or west", **selection).values()
    assert (
        facing["accuracy"]["mean"] == 0 and facing["invalid_rate"] == 1 and action["value_lost"]["mean"] > 0
    )
    stochastic_policy = fairgrid.Batched(
        lambda prompts: [{p.actions[0]: 0.6, None: 0.4} for p in prompts], size=8
    )
    facing, _ = run_rows("stochastic", stochastic_policy, **selection).values()
    assert (facing["accuracy"]["mean"], facing["invalid_rate"]) == pytest.approx((0.15, 0.4))


def test_text_only_policy_scores_at_chance_on_images(suite, tmp_path):
    def answer_from_text(prompt):
        arrows = {">>": "east", "vv": "south", "<<": "west", "^^": "north"}
        board = prompt.text.partition("Legend")[0]
        direction = next((name for arrow, name in arrows.items() if arrow in board), "east")
        return f"<answer>{direction}</answer>"

    rows = index_rows(fairgrid.run_probe(suite, policy=answer_from_text, ask="facing", n=20, out=tmp_path))
    assert {key[1:]: row["accuracy"]["mean"] for key, row in rows.items()} == {
        (modality, variant): 1 if modality == "text" else 0.25
        for modality in ("picture", "text")
        for variant in ("plain", "recoloured", "mirrored")
    }


def test_a_run_resumes_grows_and_is_read_back(suite, tmp_path):
    calls, options = [], {"ask": "front,action", "variants": "plain,mirrored", "out": tmp_path / "run"}

    def policy(prompt):
        calls.append(prompt)
        if 15 <= len(calls) < 100:
            raise RuntimeError("out of memory")
        return prompt.actions[len(prompt.text) % 3]

    with pytest.raises(fairgrid.IncompleteRunError) as raised:
        fairgrid.run_probe(suite, policy=policy, n=5, **options)
    assert raised.value.summary["answered"] == 14 and not read_probe(tmp_path / "run")["complete"]
    calls += [None] * 100
    with pytest.raises(InputError, match="resume"):
        fairgrid.run_probe(suite, policy=policy, n=5, **options)
    with pytest.raises(InputError, match="questions"):
        fairgrid.run_probe(suite, policy=policy, n=5, resume=True, **options | {"ask": "front"})
    before = len(calls)
    resumed = fairgrid.run_probe(suite, policy=policy, n=10, resume=True, **options)
    assert len(calls) - before == 80 - 14 and resumed == read_probe(tmp_path / "run")
    reference = fairgrid.run_probe(suite, policy=policy, n=10, **options | {"out": tmp_path / "whole"})
    assert resumed["rows"] == reference["rows"]


def test_a_stored_run_keeps_its_scores_and_a_changed_one_is_refused(tmp_path):
    stored, summary = json.loads((STORED_PROBE / "summary.json").read_text()), read_probe(STORED_PROBE)
    assert [row["accuracy"] for row in summary["rows"]] == [
        pytest.approx(row["accuracy"]) for row in stored["rows"]
    ]
    log = shutil.copytree(STORED_PROBE, tmp_path / "run") / "answers.jsonl"
    log.write_text(log.read_text().replace('"answers":["east"]', '"answers":["west"]', 1))
    with pytest.raises(InputError, match=r"answers.jsonl:1: the question"):
        read_probe(log.parent)


def test_the_dataset_holds_what_a_policy_is_asked(cli, suite, tmp_path):
    prompts = []
    fairgrid.run_probe(suite, policy=lambda prompt: prompts.append(prompt) or "", n=2, out=tmp_path / "run")
    rows = fairgrid.load_probes(suite, n=2)
    assert cli("probe", suite.directory, "-n", 2, "--export", tmp_path / "rows").exit_code == 0
    exported = datasets.load_dataset(str(tmp_path / "rows"), cache_dir=tmp_path / "cache")["validation"]
    assert exported.data.to_pylist() == rows.data.to_pylist() and rows[0]["images"][0].mode == "RGB"
    for row, prompt in zip(exported, prompts, strict=True):
        assert [message["content"][-1]["text"] for message in row["prompt"]] == [prompt.system, prompt.text]
        assert [image.tobytes() for image in row["images"]] == [image.tobytes() for image in prompt.images]
        assert row["choices"] == list(prompt.actions)
        assert f">{row['answers'][0]}<" in row["completion"][0]["content"][0]["text"]
        assert not row["images"] or row["images"][0].tobytes() == suite.world.draw(row["state"]).tobytes()
    assert "images" not in fairgrid.load_probes(suite, n=1, modalities="text").column_names
    assert "already exists" in cli("probe", suite.directory, "-n", 2, "--export", tmp_path / "rows").stderr


def test_command_prints_a_table_and_rejects_invalid_arguments(cli, suite, tmp_path):
    command = ["probe", suite.directory, "-p", "oracle", "-n", 8, "--out", tmp_path / "run"]
    for invalid_arguments, expected_message in [
        (["--ask", "colour"], "ask must be among facing, front"),
        (["--ask", ""], "got ''"),
        (["--from", "picture", "--text-only"], "modalities must be among text"),
        (["-n", 0], "n must"),
        (["--export", tmp_path], "takes no --policy"),
    ]:
        result = cli(*command, *invalid_arguments)
        assert result.exit_code == 2 and expected_message in result.stderr, result.stderr
    assert not list(tmp_path.iterdir())
    printed = cli(
        *command, "--ask", "facing", "--ask", "door", "--from", "text", "--variants", "plain"
    ).stdout
    assert [line.split()[:5] for line in printed.splitlines()[2:4]] == [
        [name, "text", "plain", "8", "100.0%"] for name in ("facing", "door")
    ]


def test_a_question_with_one_answer_is_not_asked(tmp_path):
    suite = fairgrid.build_suite(tmp_path, "MiniGrid-LavaGapS7-v0", seeds=range(20), validation=2, workers=1)
    assert set(fairgrid.load_probes(suite, n=2)["question"]) == set(QUESTIONS) - {"door"}
    with pytest.raises(InputError, match="door cannot be asked"):
        fairgrid.load_probes(suite, ask="door")
    with pytest.raises(InputError, match="one turn"):
        fairgrid.load_probes(suite, prompting={"history": 2})
