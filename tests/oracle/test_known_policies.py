import json
import random
import sys

import numpy as np
import pytest

import fairgrid
from fairgrid.errors import EpisodeError, InputError, LimitError
from fairgrid.oracle import distance_index, graph_finder, reach
from fairgrid.oracle.policy_names import parse_policy_name
from fairgrid.oracle.reach import compute_exact_scores, state_key
from fairgrid.oracle.table_policy import TablePolicy

TOLL_ROAD = """
from minigrid.envs import EmptyEnv

class TollRoad(EmptyEnv):
    def __init__(self, **options):
        super().__init__(size=5, agent_start_pos=None, max_steps=12, **options)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward - 0.25 * int(action == self.actions.left), *rest
"""
WORLDS = {
    "doorkey": ("MiniGrid-DoorKey-5x5-v0", {}, 13, "grid"),
    "courier": ("robocourier", {"grid_size": 3, "battery_max": 5}, 9, "vector"),
    "losing": ("MiniGrid-GoToDoor-5x5-v0", {}, 8, "view"),
}


@pytest.fixture(scope="module", params=WORLDS)
def small_suite(request, tmp_path_factory):
    env, arguments, max_steps, observation = WORLDS[request.param]
    options = {"seeds": range(12), "validation": 1, "workers": 1, "max_steps": max_steps}
    return fairgrid.build_suite(
        tmp_path_factory.mktemp(request.param), env, arguments, **options
    ), observation


class LinearPolicy:
    """A softmax of random weights, with a last column for an invalid reply."""

    def __init__(self, suite, observation):
        self.env, self.batches = fairgrid.make(suite, observation=observation), []
        shape = np.prod(self.env.observation_space.shape), len(suite.world.actions) + 1
        self.weights = np.random.default_rng(0).normal(size=shape) / 40

    def __call__(self, observations):
        self.batches.append(observations)
        exp_logits = np.exp(observations.reshape(len(observations), -1) @ self.weights)
        return exp_logits / exp_logits.sum(axis=1, keepdims=True)

    def get_state_probabilities(self, state):
        observation, _ = self.env.reset(options={"state": state})
        return dict(zip((*self.env.action_names, None), self(observation[None])[0], strict=True))


def test_array_state_and_table_policies_match_exact_scores(small_suite):
    suite, observation = small_suite
    oracle, network, table = fairgrid.Oracle(suite), LinearPolicy(suite, observation), {}
    states = [
        task.initial_state | {"step_count": index % 3} for index, task in enumerate(suite.candidates[:5])
    ]
    expected = np.array(
        [
            oracle.value(state, policy=fairgrid.StatePolicy(network.get_state_probabilities, False))
            for state in states
        ]
    )

    def query_policy(keys, queried_states, _):
        assert keys == [state_key(suite.world, state) for state in queried_states] and not table.keys() & keys
        table.update(
            zip(
                keys,
                (list(network.get_state_probabilities(state).values()) for state in queried_states),
                strict=True,
            )
        )
        return [table[key] for key in keys]

    assert expected.any() and compute_exact_scores(suite.world, states, query_policy).reward == pytest.approx(
        expected
    )
    for policy in fairgrid.ArrayPolicy(network, observation, batch_size=7), TablePolicy(table):
        assert oracle.batch(states, policy=policy).value == pytest.approx(expected)
    assert max(map(len, network.batches)) == 7


def test_exact_scores_equal_sampled_rollouts(small_suite):
    suite, oracle = small_suite[0], fairgrid.Oracle(small_suite[0])
    replies, tasks = (*oracle.actions, None), suite.candidates[:2]

    def get_probabilities(state):
        best = oracle.optimal_actions(state)
        return [0.4 / len(replies) + 0.6 * (reply in best) / len(best) for reply in replies]

    exact = compute_exact_scores(
        suite.world,
        [task.initial_state for task in tasks],
        lambda _, states, __: [*map(get_probabilities, states)],
    )
    env, rng, samples, cache = fairgrid.make(suite), random.Random(0), [], {}
    for task in tasks * 400:
        env.reset(options={"task_id": task.task_id})
        total, invalid, reached, ended = 0, 0, set(), False
        while not ended:
            state = env.get_state() | {"step_count": 0}
            row = cache.get(repr(state)) or cache.setdefault(repr(state), get_probabilities(state))
            action = rng.choices(range(len(replies)), row)[0]
            _, reward, *flags, info = env.step(action) if replies[action] else env.skip()
            total, invalid, ended = total + reward, invalid + (not replies[action]), any(flags)
            reached.update(suite.world.scorer.get_milestones(env.get_state()))
        last = env.get_state()
        milestones = [name in reached for name in suite.world.spec.milestones]
        early = info["success"] and last["step_count"] <= 7
        samples.append(
            [
                info["success"],
                total,
                last["step_count"],
                invalid,
                *milestones,
                *suite.world.scorer.get_metrics(last).values(),
                early,
            ]
        )
    values = [*exact[:4], *exact.milestones.values(), *exact.metrics.values(), exact.wins_by_step[7]]
    errors = np.std(samples, axis=0) / np.sqrt(len(samples))
    assert (abs(np.mean(samples, axis=0) - list(map(np.mean, values))) <= 3.5 * errors + 0.003).all()
    assert 0.05 < exact.wins_by_step[-1] == pytest.approx(exact.success.mean())


def test_greedy_policy_is_evaluated_only_on_reachable_states(doorkey, monkeypatch):
    oracle, task = fairgrid.Oracle(doorkey), doorkey["validation"][0]
    table = {}

    def query_policy(keys, states, _):
        rows = [[name == oracle.solution(state)[0] for name in oracle.actions] for state in states]
        table.update(zip(keys, rows, strict=True))
        return rows

    actual = compute_exact_scores(doorkey.world, [task.initial_state] * 2, query_policy)
    assert actual.states == 19 and actual.success.tolist() == [1, 1] and actual.steps.tolist() == [19, 19]
    assert (
        oracle.value(task.initial_state, policy=TablePolicy(table)) == actual.reward[0] == 1 - 0.9 * 19 / 64
    )
    with pytest.raises(InputError, match="has no probabilities for a state"):
        oracle.value(doorkey["validation"][1].initial_state, policy=TablePolicy(table))
    monkeypatch.setattr(reach, "MAX_STATES", 10)
    with pytest.raises(LimitError, match="limit of 10 states"):
        compute_exact_scores(doorkey.world, [task.initial_state], query_policy)


def test_array_policy_is_evaluated_once_per_state_and_not_cached(doorkey):
    oracle, seen, probabilities = fairgrid.Oracle(doorkey), [], [0.2] * 5
    policy = fairgrid.ArrayPolicy(lambda grids: seen.append(grids) or [probabilities] * len(grids), "grid")
    states = doorkey["validation"].states
    assert oracle.batch(states, policy=policy).value == pytest.approx(
        oracle.batch(states, policy="random").value
    )
    assert sum(map(len, seen)) == 16_960
    probabilities[:] = 1, 0, 0, 0, 0
    assert not oracle.batch(states, policy=policy).value.any()


def test_the_gradient_equals_finite_differences(small_suite):
    suite, observation = small_suite
    oracle, network, tasks = fairgrid.Oracle(suite), LinearPolicy(suite, observation), suite.candidates[:4]
    policy = fairgrid.ArrayPolicy(network, observation)
    actual = oracle.policy_gradient(policy, [task.task_id for task in tasks], gamma=0.9)
    weights = np.column_stack([actual.weights, actual.invalid_weights])
    perturbation = np.random.default_rng(1).normal(size=network.weights.shape) * 1e-7
    values = []
    for _ in range(2):
        value = oracle.batch([task.initial_state for task in tasks], 0.9, policy).value.mean()
        values.append([value, (weights * np.log(network(actual.observations))).sum()])
        network.weights += perturbation
    change, predicted = np.diff(values, axis=0)[0]
    assert actual.value == pytest.approx(values[0][0]) and change == pytest.approx(predicted, rel=1e-3, abs=0)


def test_mean_branch_return_matches_policy_value(small_suite):
    oracle = fairgrid.Oracle(small_suite[0])
    episodes = oracle.sample("epsilon:0.4", oracle.suite.candidates.task_ids[:3], rollouts=2)
    returns, steps = oracle.branch_returns(episodes, "epsilon:0.4", 3000, gamma=0.9)
    errors_of_mean = returns.mean(axis=1) - oracle.label_all(episodes, 0.9, "epsilon:0.4").value
    assert (
        abs(errors_of_mean) <= 4 * returns.std(axis=1) / np.sqrt(3000) + 1e-3
    ).all() and steps > returns.size


@pytest.mark.parametrize("graphs", [True, False], ids=["graphs", "search"])
def test_guide_matches_optimal_actions(small_suite, graphs, monkeypatch):
    suite, rng = small_suite[0], random.Random(0)
    if not graphs:
        monkeypatch.setattr(graph_finder.GraphFinder, "iter_small_graphs", lambda *_: iter(()))
    oracle, env = fairgrid.Oracle(suite), fairgrid.make(suite)
    for task in suite.candidates[:4] * 2:
        env.reset(options={"task_id": task.task_id})
        guide = oracle.follow(task.initial_state)
        while best := oracle.optimal_actions(state := env.get_state()):
            assert guide.optimal_actions() == best
            action = rng.choice([*best * 8, *oracle.actions, None])
            reward = (env.step(oracle.actions.index(action)) if action else env.skip())[1]
            loss = reward + oracle.value(env.get_state()) - oracle.value(state)
            assert oracle.advantage(state, action) == pytest.approx(loss)
            guide.step(action)
        assert guide.optimal_actions() == []
        with pytest.raises(EpisodeError):
            guide.step(None)


@pytest.mark.parametrize("max_bytes", [2**28, 2000], ids=["graphs", "search"])
def test_snapshot_values_match_state_values(small_suite, max_bytes, monkeypatch):
    monkeypatch.setattr(distance_index, "_MAX_CACHED_BYTES", max_bytes)
    assert_snapshots_equal_states(*small_suite)


def assert_snapshots_equal_states(suite, observation):
    oracle, reference_oracle, envs = (
        fairgrid.Oracle(suite),
        fairgrid.Oracle(suite),
        fairgrid.make_vec(suite, 8, observation=observation),
    )
    envs.reset(seed=0)
    for step, actions in enumerate(np.random.default_rng(0).integers(len(oracle.actions), size=(30, 8))):
        envs.step(actions)
        options = {"gamma": 0.9, "policy": None if step else "random"}
        actual, expected = (
            oracle.batch(envs.snapshot(), **options),
            reference_oracle.batch(envs.get_state(), **options),
        )
        assert all(map(np.array_equal, actual, expected))
    assert oracle.batch(envs.snapshot()[:0]).q_values.shape == (0, len(oracle.actions))
    with pytest.raises(InputError, match="another world"):
        fairgrid.Oracle("lava-crossing").batch(envs.snapshot())


def test_hosted_world_is_graded_with_env_option(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "toll_road.py").write_text(TOLL_ROAD)
    env, directory = f"{tmp_path}/toll_road.py:TollRoad", tmp_path / "suite"
    fairgrid.build_suite(directory, env, seeds=range(6), validation=1, workers=1)
    oracle = fairgrid.Oracle(directory, env=env)
    actions, state = len(oracle.actions), oracle.suite["train"][0].initial_state
    network = fairgrid.ArrayPolicy(lambda views: np.full((len(views), actions), 1 / actions), "view")
    exact = compute_exact_scores(oracle.world, [state], lambda keys, *_: network.function(keys))
    assert oracle.value(state, policy=network) == pytest.approx(oracle.value(state, policy="random"))
    assert exact.reward[0] == pytest.approx(oracle.value(state, policy="random")) and exact.reward[0] < 0
    log = tmp_path / "log.jsonl"
    log.write_text(
        "".join(json.dumps(row) + "\n" for row in oracle.sample("epsilon:0.5", rollouts=64).rows())
    )
    command = "credit", log, "--suite", directory, "--policy", "epsilon:0.5", "--group-size", 4, "--json"
    assert "--env" in cli(*command).stderr
    assert (
        json.loads(cli(*command, "--env", env).stdout)["targets"]["policy"]["methods"]["rloo"]["aim"]["high"]
        > 0.98
    )


def test_budgets_that_differ_by_task(tmp_path):
    from minigrid.envs.babyai.core.roomgrid_level import RoomGridLevel
    from minigrid.envs.babyai.core.verifier import AndInstr, GoToInstr, ObjDesc

    class OneOrTwoInstructions(RoomGridLevel):
        def __init__(self, **options):
            super().__init__(room_size=5, num_rows=1, num_cols=1, **options)

        def gen_mission(self):
            self.place_agent()
            instructions = [
                GoToInstr(ObjDesc(self.add_object(0, 0, kind)[0].type)) for kind in ("ball", "key")
            ]
            self.instrs = AndInstr(*instructions) if self._rand_bool() else instructions[0]

    suite = fairgrid.build_suite(tmp_path, OneOrTwoInstructions, seeds=range(9), validation=1, workers=1)
    oracle, states = fairgrid.Oracle(suite), list(suite.candidates.states)
    budgets = np.array([state["max_steps"] for state in states])
    episodes = oracle.sample(lambda state: {None: 1}, suite.candidates.task_ids)
    assert len(set(budgets)) == 2 and np.diff(episodes.offsets).tolist() == budgets.tolist()
    assert_snapshots_equal_states(suite, "view")
    probabilities = np.full(len(oracle.actions), 1 / len(oracle.actions))
    exact = compute_exact_scores(suite.world, states, lambda keys, *_: [probabilities] * len(keys))
    assert exact.reward == pytest.approx(oracle.batch(states, policy="random").value)


@pytest.mark.needs("torch")
def test_bfloat16_probabilities_are_accepted(doorkey):
    import torch

    oracle, state = fairgrid.Oracle(doorkey), doorkey["train"][0].initial_state
    probabilities = torch.tensor([0.3, 0.1, 1.7, 0, 0.2], dtype=torch.bfloat16, requires_grad=True).softmax(0)
    rescaled = np.array(probabilities.tolist()) / sum(probabilities.tolist())
    assert abs(sum(probabilities.tolist()) - 1) > 1e-4
    expected = oracle.value(state, policy=fairgrid.StatePolicy(lambda state: rescaled, False))
    for policy in (
        fairgrid.StatePolicy(lambda state: probabilities, False),
        fairgrid.StatePolicy(
            lambda state: dict(zip(oracle.actions, probabilities.detach(), strict=True)), False
        ),
        fairgrid.ArrayPolicy(lambda views: probabilities.expand(len(views), 5), "view"),
    ):
        assert oracle.value(state, policy=policy) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("function", "observation", "message"),
    [
        (lambda batch: np.zeros((len(batch), 5)), "grid", "sum to 1"),
        (lambda batch: np.full((len(batch), 4), 0.25), "text", "each of the 5 actions"),
        (lambda batch: np.full((1, 5), 0.2), "view", "gave 1 rows for"),
        (lambda batch: 1 / 0, "grid", "raised ZeroDivisionError"),
        (len, "pixels", "observation must be one of .*, got 'pixels'"),
    ],
)
def test_invalid_array_policy_raises_input_error(doorkey, function, observation, message):
    with pytest.raises(InputError, match=message):
        fairgrid.Oracle(doorkey).value(
            doorkey["train"][0].initial_state, policy=fairgrid.ArrayPolicy(function, observation)
        )


def test_policy_names():
    names = {
        " Optimal": "oracle",
        "UNIFORM": "random",
        "Epsilon: .50": "epsilon:0.5",
        "C:/a.py:F": "C:/a.py:F",
    }
    assert {text: parse_policy_name(text).name for text in names} == names
    for text in "greedy", "epsilon", "epsilon:nan", "epsilon:2", "a:":
        with pytest.raises(InputError):
            parse_policy_name(text)
