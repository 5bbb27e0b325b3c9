import inspect
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fairgrid
from fairgrid.credit import methods
from fairgrid.credit.methods import METHODS, NEED_NO_GROUPS
from fairgrid.credit.rollouts import Rollouts
from fairgrid.errors import InputError

from .naive_methods import Episode, NaiveMethods, Step, build_rollouts

STATES = st.sampled_from(["red key", "red door", "blue door door", "x"])
STEPS = st.builds(
    Step,
    reward=st.sampled_from([0, 0, 1, -0.5]),
    state=STATES,
    value=st.sampled_from([0, 0.25, 2]),
    is_milestone=st.booleans(),
    penalty=st.sampled_from([0, 0, 0.125]),
)
EPISODES = st.builds(
    Episode,
    group=st.sampled_from("xy"),
    tree=st.sampled_from("pq"),
    steps=st.lists(STEPS, min_size=1, max_size=5),
    final_state=STATES,
    ending=st.sampled_from(["success", "failure", "truncation"]),
)
TRANSITION_METHODS = ["graphgpo", "rewardflow", "beacon", "proxmo"]


@settings(max_examples=120, deadline=None)
@given(
    st.lists(EPISODES, min_size=1, max_size=7), st.booleans(), st.sampled_from([None, 0.01]), st.booleans()
)
def test_methods_equal_their_naive_implementations(episodes, has_penalties, epsilon, flip_over_steps):
    if not has_penalties:
        episodes = [e._replace(steps=[step._replace(penalty=0) for step in e.steps]) for e in episodes]
    rollouts, naive = build_rollouts(episodes, has_penalties), NaiveMethods(episodes)
    for name, method in METHODS.items():
        parameters, options = inspect.signature(method).parameters, {}
        if epsilon and "epsilon" in parameters:
            options["epsilon"] = epsilon
        if flip_over_steps and "over_steps" in parameters:
            options["over_steps"] = not parameters["over_steps"].default
        expected = naive.compute_credit(name, **options)
        np.testing.assert_allclose(method(rollouts, **options), expected, atol=1e-8, err_msg=name)


@pytest.mark.parametrize(
    ("success_reward", "options", "expected"),
    [
        (1, {"epsilon": 1e-6}, (1.207612, -0.724567)),
        (10, {"epsilon": 1e-6, "over_steps": True}, (2.667919, -0.373509)),
        (3, {}, (1.207615, -0.724569)),
        (3, {"over_steps": True}, (2.667920, -0.373509)),
    ],
)
def test_grpo_reproduces_the_advantages_of_other_trainers(success_reward, options, expected):
    rewards = [[0] * (length - 1) + [success_reward] for length in (10, 11, 14)] + [[0] * 50] * 5
    credit = methods.grpo(Rollouts.of(rewards), **options)
    assert credit.round(6).tolist() == [expected[0]] * 35 + [expected[1]] * 250


def test_penalty_lowers_only_its_own_step():
    rollouts = Rollouts.of([[0, 1], [0, 0]], penalties=[[0.2, 0], [0, 0]])
    assert methods.dr_grpo(rollouts) == pytest.approx([0.35, 0.55, -0.45, -0.45])
    assert methods.rloo(rollouts) == pytest.approx([0.8, 1, -0.9, -0.9])
    assert methods.reinforce(rollouts) == pytest.approx([0.8, 1, 0, 0])
    no_reward = Rollouts.of([[0, 0], [0, 0]], penalties=[[0.01, 0], [0, 0]])
    assert methods.grpo(no_reward, over_steps=True) == pytest.approx([-1.5, 0.5, 0.5, 0.5])


@pytest.fixture
def fork():
    """Return a success aa -> bb -> goal and a failure aa -> cc -> lava. Over steps, R - mean is ±0.5."""
    return Rollouts.of(
        [[0, 1], [0, 0]],
        states=[["aa", "bb"], ["aa", "cc"]],
        next_states=[["bb", "goal"], ["cc", "lava"]],
        successes=[True, False],
        milestones=[[False, True], [False, False]],
        describe_state=str,
    )


def test_graphgpo_by_hand(fork):
    # From aa the graph returns are 0.1 and 0.001, which standardise to ±1/√2. The std of R is 1/√3.
    episode_term, step_term = 3**0.5 / 2, 0.5**0.5
    expected = np.array([episode_term + step_term, episode_term])
    assert methods.graphgpo(fork, epsilon=0) == pytest.approx([*expected, *-expected])


@pytest.mark.parametrize(("distance", "expected"), [(1, 0.7071), (7, 0.2912), (10, 0.0005)])
def test_graphgpo_epsilon_is_on_the_scale_of_its_source(distance, expected):
    # With a success of 10, the returns from state 0 are 10 * 0.1**distance and a hundredth of that.
    path = list(range(distance + 2))
    rollouts = Rollouts.of(
        [[0] * distance + [1], [0]], states=[path[:-1], [0]], next_states=[path[1:], [-1]], successes=[1, 0]
    )
    step_term = methods.graphgpo(rollouts) - methods.graphgpo(rollouts, weight=0)
    assert step_term[0] == pytest.approx(expected, abs=1e-4)


def test_rewardflow_by_hand(fork):
    # V is 1, 0.9 and 0.81 for goal, bb and aa. From aa, V changes by 0.09 and -0.81, whose mean is -0.36.
    assert methods.rewardflow(fork) == pytest.approx([0.5 + 0.45, 0.5, -0.5 - 0.45, -0.5])


def test_beacon_by_hand(fork):
    # The segment returns are 0.95, 1, 0 and 0, whose mean is 0.4875.
    assert methods.beacon(fork) == pytest.approx([0.5 + 0.4625, 0.5 + 0.5125, -0.9875, -0.9875])


def test_proxmo_by_hand(fork):
    # Different texts are orthogonal, so their softmax weight is e**-10 times that of an equal text.
    weight, scale = np.exp(-10), 0.2163953 * (1 / (1 + np.exp(-(0.5**4))) - 0.5)
    baselines = [(0.95 + weight) / (2 + 2 * weight), (1 + 0.95 * weight) / (1 + 3 * weight)]
    baselines += [baselines[0], 1.95 * weight / (1 + 3 * weight)]
    episode_terms = np.repeat([0.5 * (1 + scale), -0.5 * (1 - scale)], 2)
    assert methods.proxmo(fork) == pytest.approx(episode_terms + np.subtract([0.95, 1, 0, 0], baselines))


def test_tree_grpo_by_hand():
    rollouts = Rollouts.of([[0, 1], [0], [1], [1]], trees="ppqq")
    expected = [0.5**0.5 + 0.5] * 2 + [-(0.5**0.5) - 1.5, 0.5, 0.5]
    assert methods.tree_grpo(rollouts, epsilon=0) == pytest.approx(expected)


@pytest.mark.parametrize("over_steps", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_tree_grpo_without_trees_sums_the_leaves_that_share_a_step(seed, over_steps):
    rewards, penalties = [[0.1, 0.2, 1], [0.3, 0, 0, 0]], [[0, 0.5, 0], [0.25, 0, 0, 0]]
    branch_returns = np.random.default_rng(1).random((7, 2))
    rollouts = Rollouts.of(rewards, penalties=penalties, branch=lambda count: branch_returns)
    branch_times = np.random.default_rng([seed, 7]).integers([[3], [4]], size=(2, 2))
    leaves, step_indexes = [], []
    for tree, start in enumerate([0, 3]):
        trunk = [Step(reward, penalty=p) for reward, p in zip(rewards[tree], penalties[tree], strict=True)]
        leaves.append(Episode("x", tree, trunk))
        step_indexes += range(start, start + len(trunk))
        for column, time in enumerate(branch_times[tree]):
            leaves.append(Episode("x", tree, [*trunk[:time], Step(branch_returns[start + time, column])]))
            step_indexes += [*range(start, start + time), 7]
    credit = NaiveMethods(leaves).compute_credit("tree-grpo", over_steps=over_steps)
    expected = np.bincount(step_indexes, credit)[:7]
    assert methods.tree_grpo(rollouts, over_steps, seed=seed) == pytest.approx(expected)


@pytest.mark.parametrize("name", sorted(METHODS.keys() - {*NEED_NO_GROUPS, "beacon", "proxmo"}))
def test_equal_rollouts_and_groups_of_one_get_zero_credit(name):
    groups = np.arange(30).repeat(np.arange(1, 31)).tolist()
    episodes = [
        Episode(g, 0, [Step(0, "a"), Step(0, "b"), Step(0.1 + g / 7, "c")], "d", "success") for g in groups
    ]
    assert not METHODS[name](build_rollouts(episodes, False)).any()


def test_empty_episodes_and_batches():
    rollouts = Rollouts.of([[], [0, 1], []], states=[[], "ab", []], values=[[], [0.5, 0.5], []])
    assert [credit.tolist() for credit in rollouts.split(methods.gae(rollouts, lam=0))] == [[], [0, 0.5], []]
    empty_fields = dict.fromkeys(
        ["states", "next_states", "values", "successes", "milestones", "penalties"], ()
    )
    empty = Rollouts.of([], branch=lambda count: np.zeros((0, count)), describe_state=str, **empty_fields)
    assert all(len(method(empty)) == 0 for method in METHODS.values())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Rollouts.of([0, 1]), "rewards must contain flat lists of finite numbers"),
        (lambda: Rollouts.of([[np.nan]]), "rewards must contain flat lists of finite numbers"),
        (lambda: Rollouts.of([[1], [0]], groups=[0]), "groups must have 2 entries, one per episode, got 1"),
        (
            lambda: Rollouts.of([[1]], states=[["a", "b"]]),
            r"states must have the episode lengths of rewards, \[1\], got \[2\]",
        ),
        (lambda: Rollouts.of([[1]], states=[[{}]]), "states must contain hashable keys"),
        (lambda: Rollouts.of([[1]], penalties=[[-0.1]]), "penalties must be >= 0, got -0.1"),
        (
            lambda: methods.grpo(Rollouts.of([[1]]), epsilon=-1),
            "epsilon must be a finite number >= 0, got -1",
        ),
        (lambda: methods.graphgpo(Rollouts.of([[1]], states=["a"])), "graphgpo needs `next_states`"),
        (lambda: methods.tree_grpo(Rollouts.of([[1]])), "tree-grpo without `branch` needs `trees`"),
        (lambda: methods.gigpo(Rollouts.of([[1]])), "gigpo needs `states`"),
        (
            lambda: methods.vineppo(Rollouts.of([[1]], branch=lambda count: [1])),
            r"shape \(1, 9\), got \(1,\)",
        ),
    ],
)
def test_invalid_rollouts_are_rejected(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.fixture(scope="module")
def episodes(doorkey):
    return fairgrid.Oracle(doorkey).sample("epsilon:0.5", doorkey["validation"].task_ids[:3], rollouts=32)


@pytest.mark.parametrize("suite_name", ["doorkey-8x8", "lava-crossing"])
def test_grading_gives_methods_the_data_that_the_env_would(suite_name):
    suite = fairgrid.load_suite(suite_name)
    episodes = fairgrid.Oracle(suite).sample("epsilon:0.6", suite["validation"].task_ids[:3], rollouts=12)
    env, world, rows, texts, naive_episodes = fairgrid.make(suite), suite.world, list(episodes.rows()), {}, []
    for row in rows:
        env.reset(options={"task_id": row["task_id"]})
        steps, reached = [], set(world.scorer.get_milestones(env.get_state()))
        for action in row["actions"]:
            texts[state := env.anchor(time=False)] = world.narrator.describe(env.get_state())
            _, reward, terminated, _, _ = env.step(env.action_names.index(action))
            new_milestones = set(world.scorer.get_milestones(env.get_state())) - reached
            reached |= new_milestones
            steps.append(Step(reward, state, is_milestone=bool(new_milestones) or reward > 0))
        ending = "success" if reward > 0 else "failure" if terminated else "truncation"
        naive_episodes.append(Episode(row["task_id"], 0, steps, env.anchor(time=False), ending))
    assert len({episode.ending for episode in naive_episodes}) > 1
    expected, received = build_rollouts(naive_episodes, False, texts.get), []
    for source in episodes, rows:  # with and without a known policy
        fairgrid.grade_credit(
            source, suite, methods={"mine": lambda batch: received.append(batch) or batch.rewards}
        )
        actual = received.pop()
        for name in "milestones", "successes", "truncations":
            assert getattr(actual, name).tolist() == getattr(expected, name).tolist(), name
        is_self_loop = expected.states == expected.next_states
        assert (actual.states == actual.next_states).tolist() == is_self_loop.tolist()
        for name in "hgpo", *TRANSITION_METHODS:
            np.testing.assert_allclose(
                METHODS[name](actual), METHODS[name](expected), atol=1e-9, err_msg=name
            )


def test_default_grading_does_not_replay_episodes_in_a_simulator(episodes, monkeypatch):
    def fail(*arguments):
        raise InputError("replayed")

    monkeypatch.setattr("fairgrid.credit.transitions.start_task", fail)
    fairgrid.grade_credit(episodes, methods={"mine": methods.hgpo})
    with pytest.raises(InputError, match="replayed"):
        fairgrid.grade_credit(episodes, baselines=["beacon"])


def test_transition_and_tree_methods_are_graded_and_reported(cli, episodes, tmp_path):
    log_path, names = tmp_path / "log.jsonl", [*TRANSITION_METHODS, "tree-grpo"]
    log_path.write_text("".join(json.dumps(row) + "\n" for row in episodes.rows()))
    options = (
        "--policy",
        "epsilon:0.5",
        "--group-size",
        8,
        "--json",
        *(f"--baseline={name}" for name in names),
    )
    (tmp_path / "grades.json").write_text(output := cli("credit", log_path, *options).stdout)
    scores = json.loads(output)["targets"]["policy"]["methods"]
    assert all(scores[name]["rank_correlation"]["mean"] > 0 for name in names)
    assert [scores[name]["extra_rollouts"] for name in names] == [0, 0, 0, 0, 2 * len(episodes.actions)]
    result = cli("report", tmp_path / "grades.json", "--html", tmp_path / "page.html")
    assert result.exit_code == 0, result.stderr
    assert all(f">{name}</text>" in (tmp_path / "page.html").read_text() for name in names)


def test_gae_with_exact_values_is_the_exact_advantage_and_vineppo_counts_its_rollouts(doorkey, episodes):
    labels = fairgrid.Oracle(doorkey).label_all(episodes, policy="epsilon:0.5")
    rows = [
        row | {"critic": episode_labels.value.tolist()}
        for row, episode_labels in zip(episodes.rows(), labels, strict=True)
    ]
    options = {"baselines": ["GAE", "vineppo"], "methods": {"td": lambda given: methods.gae(given, lam=0)}}
    grades = fairgrid.grade_credit(iter(rows), policy="epsilon:0.5", values="critic", group_size=8, **options)
    scores = grades.targets["policy"].methods
    assert scores["td"].rank_correlation.mean == pytest.approx(1) and scores["td"].aim.mean == pytest.approx(
        1
    )
    assert scores["td"].noise.mean < scores["gae"].noise.mean and scores["vineppo"].aim.high > 0.99
    assert scores["vineppo"].extra_rollouts == 9 * len(episodes.actions) < scores["vineppo"].extra_steps
    assert scores["gae"].extra_rollouts == 0
    with pytest.raises(InputError, match="gae needs `values`"):
        fairgrid.grade_credit(rows, baselines=["gae"])
    with pytest.raises(InputError, match="needs a known policy"):
        fairgrid.grade_credit(rows, baselines=["vineppo"])


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (lambda rollouts: 1 / 0, "mine failed: ZeroDivisionError"),
        (lambda rollouts: rollouts.returns, "a finite number for each"),
        (lambda rollouts: rollouts.rewards * np.nan, "a finite number for each"),
        (lambda rollouts: rollouts.rewards.fill(0), "read-only"),
        (lambda rollouts: rollouts.next_states.fill(0), "read-only"),
    ],
)
def test_a_faulty_method_is_named(episodes, method, message):
    with pytest.raises(InputError, match=message):
        fairgrid.grade_credit(episodes, methods={"mine": method})
