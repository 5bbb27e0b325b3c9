import itertools
import re
from xml.etree import ElementTree

import numpy as np
import pytest

import fairgrid
from fairgrid.credit import methods
from fairgrid.credit.figures import GRID_COLOR
from fairgrid.credit.grades import PolicyWarning
from fairgrid.credit.rollouts import Rollouts
from fairgrid.errors import InputError

POLICY = "epsilon:0.5"
ACTIONS = ("left", "right", "forward")


@pytest.fixture(scope="module")
def oracle(doorkey):
    return fairgrid.Oracle(doorkey)


@pytest.fixture(scope="module")
def episodes(oracle):
    """Sample a typical log, with one group per task."""
    return oracle.sample(POLICY, "validation", rollouts=8)


def grade_methods(episodes, credit=None, **options):
    episodes = episodes if credit is None else episodes.with_credit(credit)
    return fairgrid.grade_credit(episodes, **options).targets["policy"].methods


def reward_forward(episodes):
    return np.where(episodes.actions == 2, 1.0, -1.0)


def get_probabilities(state):
    return dict(zip(ACTIONS, (0.2, 0.3, 0.5) if state["agent_dir"] % 2 else (0.35, 0.25, 0.4), strict=True))


class Enumeration:
    """Every episode of one task, stepped in the env, which gives the exact moments of a group of two."""

    def __init__(self, suite, task):
        self.env, self.state_indexes, self.episodes = fairgrid.make(suite), {}, []
        self.extend(task.initial_state, 1.0, [])
        self.episode_probabilities = np.array([probability for probability, _ in self.episodes])
        self.score_vectors = [
            np.zeros((len(steps), len(self.state_indexes), 3)) for _, steps in self.episodes
        ]
        for score_vectors, (_, steps) in zip(self.score_vectors, self.episodes, strict=True):
            for step_index, (state, action, probabilities, _) in enumerate(steps):
                score_vectors[step_index, state] = np.eye(3)[action] - probabilities
        self.gradient = sum(
            probability * sum(step[3] for step in steps) * score_vectors.sum(axis=0)
            for (probability, steps), score_vectors in zip(self.episodes, self.score_vectors, strict=True)
        )

    def extend(self, state, probability, steps):
        state_index = self.state_indexes.setdefault(repr(state | {"step_count": 0}), len(self.state_indexes))
        probabilities = list(get_probabilities(state).values())
        for action in range(3):
            self.env.reset(options={"state": state})
            _, reward, terminated, truncated, _ = self.env.step(action)
            longer = [*steps, (state_index, action, probabilities, reward)]
            if terminated or truncated:
                self.episodes.append((probability * probabilities[action], longer))
            else:
                self.extend(self.env.get_state(), probability * probabilities[action], longer)

    def compute_aim_and_noise(self, method):
        pairs = list(itertools.product(range(len(self.episodes)), repeat=2))
        states, actions, _, rewards = zip(
            *(zip(*self.episodes[index][1], strict=True) for pair in pairs for index in pair), strict=True
        )
        rollouts = Rollouts.of(rewards, np.arange(len(rewards)) // 2, states)
        flat = method(rollouts) if method else np.where(np.concatenate(actions) == 2, 1.0, -1.0)
        credit, mean, second_moment = iter(rollouts.split(flat)), 0, 0
        for pair in pairs:
            update = sum(np.tensordot(next(credit), self.score_vectors[index], 1) for index in pair)
            probability = self.episode_probabilities[list(pair)].prod()
            mean, second_moment = mean + probability * update, second_moment + probability * (update**2).sum()
        signal = (mean**2).sum()
        return (mean * self.gradient).sum() / np.sqrt(signal * (self.gradient**2).sum()), 2 * (
            second_moment / signal - 1
        )


@pytest.fixture(scope="module")
def enumerated_task(tmp_path_factory):
    options = {"seeds": range(40), "validation": 1, "workers": 1, "max_steps": 4}
    suite = fairgrid.build_suite(tmp_path_factory.mktemp("tiny"), "MiniGrid-Empty-Random-5x5-v0", **options)
    task = next(task for task in suite.candidates if task.metadata["shortest_length"] == 2)
    enumeration = Enumeration(suite, task)
    assert enumeration.episode_probabilities.sum() == pytest.approx(1)
    named_methods = {"yours": None, "grpo": methods.grpo, "rloo": methods.rloo, "gigpo": methods.gigpo}
    return (
        fairgrid.Oracle(suite),
        task,
        {name: enumeration.compute_aim_and_noise(item) for name, item in named_methods.items()},
    )


def test_aim_and_noise_equal_enumeration(enumerated_task):
    oracle, task, expected_scores = enumerated_task
    episodes = oracle.sample(get_probabilities, [task.task_id], rollouts=120_000)
    actual = grade_methods(episodes, reward_forward(episodes), group_size=2)
    assert (
        expected_scores["rloo"][0] == pytest.approx(1)
        and expected_scores["yours"][0] < 0.7
        and expected_scores["gigpo"][0] < 0.999
    )
    for name, (aim, noise) in expected_scores.items():
        assert actual[name].aim.mean == pytest.approx(aim, abs=0.002 if name != "yours" else 0.01)
        assert actual[name].noise.mean == pytest.approx(noise, rel=0.04)


def test_intervals_cover_the_enumerated_values(enumerated_task):
    oracle, task, expected_scores = enumerated_task
    covered = []
    for seed in range(60):
        episodes = oracle.sample(fairgrid.StatePolicy(get_probabilities, False), [task.task_id], 800, seed)
        actual = grade_methods(episodes, reward_forward(episodes), group_size=2, baselines=["gigpo"])
        covered.append(
            [
                low <= expected <= high
                for name in ("yours", "gigpo")
                for expected, (_, low, high) in zip(expected_scores[name], actual[name][:2], strict=True)
            ]
        )
    assert (np.mean(covered, axis=0) >= 0.87).all() and np.mean(covered) < 1


def test_one_group_per_task_separates_unbiased_from_biased_methods(episodes):
    actual = grade_methods(episodes, reward_forward(episodes))
    assert actual["exact"].aim == pytest.approx((1, 1, 1)) and actual["exact"].control
    for name in "yours", "changed":
        assert 0.55 < actual[name].aim.low < actual[name].aim.high < 0.7
    assert actual["rloo"].aim.low > 0.9 and actual["rloo"].aim.high == 1
    assert (
        actual["exact"].noise.high
        < actual["gigpo"].noise.low
        < actual["gigpo"].noise.high
        < actual["grpo"].noise.low
    )
    assert actual["constant"].aim is None and "no expected update" in actual["constant"].undefined


def test_one_group_per_task_agrees_with_several(oracle, episodes):
    many = oracle.sample(POLICY, "validation", rollouts=32, seed=1)
    one, four = (
        grade_methods(episodes, reward_forward(episodes)),
        grade_methods(many, reward_forward(many), group_size=8),
    )
    for name in "yours", "gigpo":
        assert one[name].aim.low < four[name].aim.mean < one[name].aim.high
        assert one[name].noise.low < four[name].noise.mean < one[name].noise.high


def test_scale_changes_nothing_and_a_baseline_changes_only_noise(oracle, episodes):
    labels, credit = oracle.label_all(episodes, policy=POLICY), reward_forward(episodes)
    baseline = 7 + np.sin(labels.distance) + 30 * labels.value - labels.step_count / 9
    changes = {
        "tiny": credit * 1e-40,
        "huge": credit * 1e40,
        "shifted": credit + baseline,
        "opposite": -credit,
    }
    changes |= {"q": labels.q_value, "only": baseline}
    custom_methods = {
        name: lambda rollouts, state_indexes=state_indexes: state_indexes
        for name, state_indexes in changes.items()
    }
    actual = grade_methods(episodes, credit, baselines=[], methods=custom_methods)
    aim, noise = actual["yours"][:2]
    for name in "tiny", "huge":
        assert actual[name].aim == pytest.approx(aim, rel=1e-9) and actual[name].noise == pytest.approx(
            noise, rel=1e-9
        )
    assert (
        actual["shifted"].aim == pytest.approx(aim, rel=1e-9)
        and actual["shifted"].noise.low > 10 * noise.high
    )
    assert actual["opposite"].aim.mean == pytest.approx(-aim.mean)
    assert actual["q"].aim.mean == pytest.approx(1) and actual["only"].undefined


def test_the_order_of_the_episodes_changes_nothing(oracle):
    episodes = oracle.sample(POLICY, oracle.suite["validation"].task_ids[:64], rollouts=8)
    rows = list(episodes.rows())
    forwards, backwards = (grade_methods(item, policy=POLICY)["gigpo"] for item in (rows, rows[::-1]))
    assert forwards.aim == pytest.approx(backwards.aim) and forwards.noise == pytest.approx(backwards.noise)


def test_too_few_episodes_suggests_a_sufficient_count(oracle):
    tasks = oracle.suite["validation"].task_ids[:4]
    actual = grade_methods(oracle.sample(POLICY, tasks, rollouts=8))["exact"]
    assert (
        actual.aim is actual.noise is None and "an interval needs 8 groups, and there are 4" in actual.too_few
    )
    episode_count = int(re.search(r"\((\d+) episodes\)", actual.too_few)[1])
    more = grade_methods(oracle.sample(POLICY, tasks, rollouts=episode_count // 4), group_size=8)
    assert more["exact"].aim.mean == pytest.approx(1)

    noisy_policy = "epsilon:0.7"
    actual = grade_methods(oracle.sample(noisy_policy, tasks, rollouts=32), group_size=8)["grpo"]
    episode_count = int(re.search(r"([\d,]+) episodes of these", actual.too_few)[1].replace(",", ""))
    assert grade_methods(
        oracle.sample(noisy_policy, tasks, rollouts=episode_count // 32 * 8 + 8), group_size=8
    )["grpo"].aim


def test_tasks_that_share_no_states_need_several_groups():
    oracle = fairgrid.Oracle("multiroom")
    tasks = oracle.suite["validation"].task_ids[:8]
    assert (
        "only 0% of the gradient"
        in grade_methods(oracle.sample(POLICY, tasks, rollouts=8))["changed"].too_few
    )
    assert grade_methods(oracle.sample(POLICY, tasks, rollouts=32), group_size=8)["changed"].aim


def test_random_credit_has_no_aim(episodes):
    actual = grade_methods(
        episodes, np.random.default_rng(0).normal(size=len(episodes.actions)), baselines=[]
    )["yours"]
    assert actual.aim is None and "from 0, which it may be" in actual.too_few


def test_a_policy_that_cannot_improve_has_no_gradient(oracle):
    actual = grade_methods(oracle.sample("epsilon:0", "validation", rollouts=2))
    assert all("the exact gradient is 0" in method.undefined for method in actual.values())


def test_zero_probability_actions_are_rejected(cli, episodes, tmp_path):
    rows = list(episodes.rows())[:40]
    with pytest.raises(InputError, match=r"row 0: action \d+ is \w+, which the policy epsilon:0 never plays"):
        fairgrid.grade_credit(rows, policy="epsilon:0.0")
    with pytest.raises(InputError, match="never plays"):
        fairgrid.grade_credit(rows, policy="oracle")
    with pytest.raises(
        InputError, match="row 1: action 2 is an invalid reply, which the policy uniform never"
    ):
        fairgrid.grade_credit([rows[0], rows[1] | {"actions": ["left", None]}], policy="random")


@pytest.mark.parametrize("policy_name", ["uniform", "epsilon:0.4", "epsilon:0.6"])
def test_episodes_of_another_policy_get_a_warning_and_no_aim(episodes, policy_name):
    with pytest.warns(PolicyWarning, match="do not look like"):
        grades = fairgrid.grade_credit(list(episodes.rows())[:400], policy=policy_name)
    assert grades.summary()["warning"] and grades.targets["policy"].methods["grpo"].aim is None


def test_the_plot_shows_every_method_and_keeps_names_as_text(episodes):
    grades = fairgrid.grade_credit(episodes, methods={"<b>&\0$x$": methods.dr_grpo})
    root = ElementTree.fromstring(grades.plot())
    texts = {element.text for element in root.findall(".//{*}text")}
    assert {"<b>& $x$", "grpo", "exact", "constant", "no expected update"} <= texts
    markers = [use for use in root.findall(".//{*}use") if GRID_COLOR not in use.get("style")]
    assert len(markers) == 2 * 7
