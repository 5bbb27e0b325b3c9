"""The critic questions: exact answers, balance, prompts and the process-reward dataset."""

import functools
import itertools
import re
from collections import Counter, defaultdict

import datasets
import pytest

import fairgrid
from custom_worlds import TwoCells
from fairgrid.evaluation.probes import descriptions
from fairgrid.evaluation.probes.critics import CRITIC_QUESTIONS
from fairgrid.evaluation.probes.probe_set import ProbeSet
from fairgrid.evaluation.probes.summary import read_probe
from fairgrid.worlds.hosted import config_inference

CASE_COUNT = 16
CHANCE_ACCURACY = {"optimal": 1 / 2, "nearer": 1 / 2, "decisive": 1 / 4}
DOORKEY, LAVA = "MiniGrid-DoorKey-6x6-v0", "MiniGrid-LavaGapS7-v0"


@pytest.fixture(scope="module")
def get_suite(tmp_path_factory):
    @functools.cache
    def build_suite(env_id):
        directory, validation = tmp_path_factory.mktemp("suite"), 4 if env_id == LAVA else 6
        return fairgrid.build_suite(directory, env_id, seeds=range(24), validation=validation, workers=1)

    return build_suite


@pytest.fixture(scope="module", params=[DOORKEY, LAVA, "robocourier"])
def probe_set(request, get_suite):
    return ProbeSet(get_suite(request.param), fairgrid.Prompting(), CRITIC_QUESTIONS, CASE_COUNT, None, None)


def test_answers_match_a_replay_of_the_prompt(probe_set):
    """Takes the actions and the budget from the wording, and recomputes the answer in each variant."""
    suite = probe_set.suite
    env, oracle = fairgrid.make(suite), fairgrid.Oracle(suite)
    for probe in probe_set.probes:
        case, question = probe.case, probe.condition.question
        if probe.condition.modality != "text":
            continue
        actions = re.findall(r"(?:the action|step \d:) (\w+)", case.wording)
        env.reset(options={"state": case.state})
        states = [case.state]
        for action in actions:
            env.step(suite.world.actions.index(action))
            states.append(env.unwrapped.get_state())
        if question == "optimal":
            expected = "yes" if actions[0] in oracle.optimal_actions(case.state) else "no"
            assert case.advantage == pytest.approx(oracle.advantage(case.state, actions[0]))
        elif question == "nearer":
            first, second = map(oracle.distance, case.states)
            assert first != second and case.distances == (first, second)
            expected = "first" if first < second else "second"
        else:
            budget = int(re.search(r"you had (\d+) actions", case.wording)[1])
            distances = [oracle.distance(state | {"step_count": 0}) for state in states]
            is_lost = [each is None or each > budget - step for step, each in enumerate(distances)]
            assert list(case.states) == states[:-1] and list(case.distances) == distances
            assert budget == case.state["max_steps"] - case.state["step_count"] >= len(actions)
            expected = str(is_lost.index(True))
            if suite.world.solver.has_only_win_reward:
                assert [oracle.value(state) == 0 for state in states] == is_lost
        assert case.answers == (expected,), probe.key


def test_no_policy_that_ignores_the_boards_exceeds_chance(probe_set):
    """The best such policy memorises the answer for each text and each pattern of repeated images."""
    answer_counts = defaultdict(lambda: defaultdict(Counter))
    for probe in probe_set.probes:
        if probe.condition.modality == "picture":
            prompt = probe.build_prompt()
            images = [picture.png for picture in prompt.pictures]
            texts = [(turn.text, turn.reply) for turn in prompt.earlier]
            features = prompt.system, *texts, prompt.text, prompt.step, *map(images.index, images)
            answer_counts[probe.condition][features].update(probe.case.answers)
    assert {condition.question for condition in answer_counts} == set(CRITIC_QUESTIONS)
    for condition, by_features in answer_counts.items():
        correct_count = sum(max(counts.values()) for counts in by_features.values())
        assert correct_count == CASE_COUNT * CHANCE_ACCURACY[condition.question], condition


def test_text_prompt_adds_only_the_boards(probe_set):
    by_key, narrator = {probe.key: probe for probe in probe_set.probes}, probe_set.suite.world.narrator
    for (condition, index), probe in by_key.items():
        if condition.modality == "text":
            prompt = probe.build_prompt()
            image_prompt = by_key[condition._replace(modality="picture"), index].build_prompt()
            boards = list(map(narrator.describe, probe.case.states))
            assert not prompt.earlier and not prompt.pictures
            assert re.search(".*".join(map(re.escape, boards)), prompt.text, re.DOTALL)
            texts = ["", *boards, *(turn.text for turn in image_prompt.earlier), image_prompt.text]
            assert set(prompt.text.split("\n")) <= set("\n".join(texts).split("\n"))


def test_run_scores_resumes_and_is_read_back(get_suite, tmp_path):
    run_probe = functools.partial(
        fairgrid.run_probe, get_suite(DOORKEY), ask=CRITIC_QUESTIONS, variants="plain"
    )
    run_probe(policy="oracle", n=3, out=tmp_path / "oracle")
    summary = run_probe(policy="oracle", n=8, out=tmp_path / "oracle", resume=True)
    assert [row["accuracy"]["mean"] for row in summary["rows"]] == [1] * 6
    assert read_probe(tmp_path / "oracle") == summary
    constant = run_probe(
        policy=lambda prompt: f"<answer>{prompt.actions[1]}</answer>", n=8, out=tmp_path / "c"
    )
    for row in constant["rows"]:
        assert row["accuracy"]["mean"] == row["constant"] == CHANCE_ACCURACY[row["question"]]


def test_export_is_a_process_reward_dataset(cli, get_suite, tmp_path):
    suite = get_suite(DOORKEY)
    command = [
        "probe",
        suite.directory,
        "--ask",
        "facing,optimal,nearer,decisive",
        "--variants",
        "plain",
        "-n",
        4,
    ]
    assert cli(*command, "--split", "train", "--export", tmp_path / "rows").exit_code == 0
    rows = datasets.load_dataset(str(tmp_path / "rows"), cache_dir=tmp_path / "cache")["train"]
    assert len(rows) == 4 * 2 * 4 and set(rows["task_id"]) <= set(suite["train"].task_ids)
    for row in rows:
        shape = {"facing": (1, 0, 0), "optimal": (1, 1, 2), "nearer": (2, 0, 2), "decisive": (4, 4, 5)}
        assert tuple(len(row[key]) for key in ("states", "actions", "distances")) == shape[row["question"]]
        assert row["states"][0] == row["state"]
        if row["modality"] == "picture":
            expected = [suite.world.draw(state).tobytes() for state in row["states"]]
            assert [image.tobytes() for image in row["images"]] == expected
        if row["question"] == "optimal":
            before, after = row["distances"]
            assert (row["answers"] == ["yes"]) == (row["advantage"] == 0) == (after == before - 1)
    assert "needs --export" in cli(*command, "--split", "train", "-p", "oracle").stderr
    assert "split must" in cli(*command, "--split", "test", "--export", tmp_path / "other").stderr


def test_training_questions_share_no_state_with_validation_questions(get_suite):
    suite = get_suite(DOORKEY)
    probe_sets = (
        ProbeSet(suite, fairgrid.Prompting(), "facing", 10_000, "text", "plain", split)
        for split in ("train", "validation")
    )
    train, validation = ({suite.world.encode_state(p.case.state) for p in each.probes} for each in probe_sets)
    assert train and validation and train.isdisjoint(validation)


def test_critic_questions_are_opt_in_and_every_name_is_described(get_suite):
    default = ProbeSet(get_suite(DOORKEY), fairgrid.Prompting(), None, 1, None, None)
    assert list(descriptions.QUESTION_DESCRIPTIONS) == list(
        itertools.chain(default.question_names, CRITIC_QUESTIONS)
    )
    assert list(descriptions.MODALITY_DESCRIPTIONS) == default.modalities
    assert list(descriptions.VARIANT_DESCRIPTIONS) == default.variants


@pytest.mark.parametrize("has_values", [True, False])
def test_hosted_world_has_critic_questions(has_values, tmp_path, monkeypatch):
    if not has_values:
        monkeypatch.setattr(config_inference, "_MAX_GRAPH_STEPS", 20)
    suite = fairgrid.build_suite(tmp_path, TwoCells, seeds=range(12), validation=3, workers=1)
    rows = fairgrid.load_probes(suite, ask=CRITIC_QUESTIONS, n=4, modalities="picture", env=TwoCells)
    assert suite.world.solver.has_values == has_values and len(rows) == 3 * 4
    # All distances are short, so the episodes of "decisive" have two steps.
    assert sorted(answer for (answer,) in rows["answers"][8:]) == ["1", "1", "2", "2"]
    for row in rows.select(range(4)):
        before, after = row["distances"]
        assert before == fairgrid.Oracle(suite).distance(row["state"])
        assert (row["advantage"] is not None) == has_values
        assert (row["answers"] == ["yes"]) == (after == before - 1)
