import copy
import functools
import math
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest

import fairgrid
from fairgrid.errors import InputError, LimitError, UnsupportedError
from fairgrid.oracle import graph_finder as oracle_finder
from fairgrid.oracle import graphs as oracle_graphs
from fairgrid.oracle import mdp as oracle_mdp
from fairgrid.oracle.policies import StatePolicy
from fairgrid.worlds.base import SUCCESS, TERMINATED, TRUNCATED
from fairgrid.worlds.grid import search

COURIER = {"grid_size": 3, "battery_max": 5, "step_cost": 0.1, "delivery_reward": 0.7}
COURIER |= {"battery_fail_penalty": 0.3}
RECIPES = {
    "doorkey": ("MiniGrid-DoorKey-5x5-v0", {}, 13),
    "lava": ("MiniGrid-LavaGapS5-v0", {}, 9),
    "drop": ("MiniGrid-KeyCorridorS3R1-v0", {}, 17),
    "courier": ("robocourier", COURIER, 9),
    "stranded": ("robocourier", {"grid_size": 6, "battery_max": 6}, None),
    "huge": ("MiniGrid-KeyCorridorS6R3-v0", {}, None),
}
SMALL = ["doorkey", "lava", "drop", "courier"]


@pytest.fixture(scope="module")
def suites(tmp_path_factory):
    @functools.cache
    def build(name):
        env, arguments, max_steps = RECIPES[name]
        options = {"seeds": range(3 if name == "huge" else 24), "validation": 1, "workers": 1}
        return fairgrid.build_suite(
            tmp_path_factory.mktemp(name), env, arguments, max_steps=max_steps, **options
        )

    return build


@pytest.fixture(scope="module")
def oracle(doorkey):
    return fairgrid.Oracle(doorkey)


def sample_episode(suite, task, seed, epsilon=0.4, max_length=60):
    """Return the actions, rewards and states of an epsilon-optimal episode with invalid replies."""
    env, rng = fairgrid.make(suite), random.Random(seed)
    env.reset(options={"task_id": task.task_id})
    actions, rewards, states = [], [], [env.get_state()]
    while not suite.world.get_outcome(states[-1]) and len(actions) < max_length:
        solution = suite.world.solver.solve(states[-1])
        choices = [*range(len(suite.world.actions)), None]
        actions.append(solution[0] if solution and rng.random() > epsilon else rng.choice(choices))
        rewards.append((env.skip() if actions[-1] is None else env.step(actions[-1]))[1])
        states.append(env.get_state())
    return actions, rewards, states


class NativeTransitions:
    """Transitions from NativeTransitions's env, restored to a saved state before each step."""

    def __init__(self, world, state):
        self.env, self.actions, self.states_by_key = (
            fairgrid.restore_native(state),
            world.spec.native_actions,
            {},
        )
        self.start = self.save_state()

    def save_state(self):
        env = self.env
        held = env.carrying and env.carrying.encode()
        key = env.grid.encode().tobytes(), tuple(env.agent_pos), env.agent_dir, held, env.step_count
        self.states_by_key[key] = env.grid, env.carrying, getattr(env, "obj", None)
        return key

    def move(self, key, action):
        env, (grid, *objects) = self.env, self.states_by_key[key]
        walls = {id(cell): cell for cell in grid.grid if cell and cell.type == "wall"}
        env.grid, env.carrying, env.obj = copy.deepcopy((grid, *objects), walls)
        _, env.agent_pos, env.agent_dir, _, env.step_count = key
        _, reward, terminated, truncated, _ = env.step(self.actions[action])
        return Fraction(reward), None if terminated or truncated else self.save_state()


class CourierTransitions:
    """Transitions from our env, with rewards as exact decimal fractions."""

    def __init__(self, suite, state):
        self.env, self.states_by_key = fairgrid.make(suite), {repr(state): state}
        self.start = repr(state)

    def move(self, key, action):
        self.env.reset(options={"state": self.states_by_key[key]})
        _, reward, terminated, truncated, _ = self.env.step(action)
        after = self.env.get_state()
        self.states_by_key[repr(after)] = after
        return Fraction(f"{reward:.6f}"), None if terminated or truncated else repr(after)


def compute_brute_force_q(move, actions, gamma, epsilon=None):
    """Return a Q function in exact fractions, computed by exhaustive recursion."""
    best = None if epsilon is None else compute_brute_force_q(move, actions, 1)

    @functools.cache
    def get_value(key):
        if key is None or best is None:
            return 0 if key is None else max(q_values(key))
        optimal = [q for q, top in zip(q_values(key), best(key), strict=True) if top == max(best(key))]
        return epsilon * sum(q_values(key)) / actions + (1 - epsilon) * sum(optimal) / len(optimal)

    @functools.cache
    def q_values(key):
        moves = [move(key, action) for action in range(actions)]
        return [reward + gamma * get_value(after) for reward, after in moves]

    return q_values


@pytest.mark.parametrize("name", SMALL)
def test_values_equal_brute_force(suites, name):
    suite = suites(name)
    oracle, names = fairgrid.Oracle(suite), suite.world.actions
    for seed, task in enumerate(suite.candidates[: 8 if name == "courier" else 1]):
        state = task.initial_state
        reference = (
            CourierTransitions(suite, state) if name == "courier" else NativeTransitions(suite.world, state)
        )
        move = functools.cache(reference.move)
        keys, env, rng = [(reference.start, state)], fairgrid.make(suite), random.Random(seed)
        for _ in range(6):
            key, _ = reference.start, env.reset(options={"state": state})
            while key is not None:
                keys.append((key, env.get_state()))
                good = suite.world.solver.solve(keys[-1][1])
                action = good[0] if good and rng.random() < 0.7 else rng.randrange(len(names))
                key, _ = move(key, action)[1], env.step(action)
        for gamma in 1, Fraction(9, 10), 0:
            optimal = compute_brute_force_q(move, len(names), gamma)
            for key, state in keys:
                expected, actual = optimal(key), oracle.q_values(state, float(gamma))
                tolerance = 0 if gamma == 1 and name != "courier" else 1e-13
                assert list(actual.values()) == pytest.approx(
                    list(map(float, expected)), rel=0, abs=tolerance
                )
                assert oracle.value(state, float(gamma)) == max(actual.values())
                best = [action for action, q in zip(names, expected, strict=True) if q == max(expected)]
                assert oracle.optimal_actions(state, float(gamma)) == best
            for policy, epsilon in ("uniform", 1), ("epsilon:0.25", Fraction(1, 4)):
                expected = compute_brute_force_q(move, len(names), gamma, epsilon)
                actual = oracle.batch([state for _, state in keys], float(gamma), policy).q_values
                expected_values = np.array([expected(key) for key, _ in keys], float)
                np.testing.assert_allclose(
                    actual, expected_values, rtol=1e-12, atol=1e-14 * (name == "courier")
                )


def test_rounding_breaks_no_tie(suites):
    # The package is out of range. Dying in two steps costs 5.2, and so do 52 steps around the charger.
    oracle = fairgrid.Oracle(suites("stranded"))
    positions = {"robot": [1, 0], "charger": [0, 0], "pickup": [5, 5], "dropoff": [5, 4], "battery": 2}
    state = oracle.suite.candidates[0].initial_state | positions
    assert oracle.distance(state) is None
    shorter, tied, longer = (state | {"step_count": 200 - left} for left in (51, 52, 53))
    assert len(set(oracle.q_values(tied).values())) == 2
    assert oracle.optimal_actions(tied) == ["up", "down", "left", "right"]
    assert oracle.optimal_actions(shorter) == ["left"]
    assert oracle.value(longer) == pytest.approx(-5.2)


def test_root_value_equals_shortest_win_reward(doorkey, oracle):
    lengths = {task.task_id: task.metadata["shortest_length"] for task in doorkey.candidates}
    actual = {
        table.task_id: (table.distance[table.root], table.values[0, table.root]) for table in oracle.tables()
    }
    assert actual == {task_id: (length, 1 - 0.9 * (length / 64)) for task_id, length in lengths.items()}


@pytest.mark.parametrize("name", [*SMALL, "huge"])
@pytest.mark.parametrize("searches", [0, 10**9], ids=["graphs", "search"])
def test_labels_match_single_state_queries_and_env_rewards(suites, name, searches, monkeypatch):
    monkeypatch.setattr(oracle_finder, "_SEARCHED_BYTES_BEFORE_GRAPHS", searches)
    monkeypatch.setattr(search, "MAX_NODES", 2**18)  # to give up on the huge graph sooner
    suite = suites(name)
    tasks = suite.candidates[:1] if name == "huge" else suite.candidates[:4] * 3
    samples = [sample_episode(suite, task, seed, max_length=25) for seed, task in enumerate(tasks)]
    episodes = [(task.task_id, actions) for task, (actions, _, _) in zip(tasks, samples, strict=True)]
    full = fairgrid.Oracle(suite).label_all(episodes, 0.9, every_action=True)
    plain, single = fairgrid.Oracle(suite).label_all(episodes, 0.9), fairgrid.Oracle(suite)
    for labels, basic_labels, (actions, rewards, states) in zip(full, plain, samples, strict=True):
        before = states[:-1]
        assert labels.reward.tolist() == rewards
        assert labels.outcome.tolist() == [suite.world.get_outcome(states[-1])]
        assert labels.step_count.tolist() == list(range(len(actions)))
        assert [None if d < 0 else d for d in labels.distance] == [single.distance(s) for s in before]
        assert labels.value.tolist() == [single.value(state, 0.9) for state in before]
        assert labels.q_values.tolist() == [list(single.q_values(s, 0.9).values()) for s in before]
        assert labels.advantages.tolist() == single.batch(before, 0.9).advantages.tolist()
        backed_up = [r + 0.9 * single.value(s, 0.9) for r, s in zip(rewards, states[1:], strict=True)]
        np.testing.assert_allclose(labels.q_value, backed_up, rtol=1e-13)
        np.testing.assert_allclose(labels.advantage, labels.q_value - labels.value, atol=1e-13)
        anchor_keys = [fairgrid.anchor_key("task", state, time=False) for state in before]
        assert list(map(anchor_keys.index, anchor_keys)) == [
            list(labels.situation).index(s) for s in labels.situation
        ]
        for field in "value", "q_value", "advantage", "decisive":
            assert getattr(basic_labels, field).tolist() == getattr(labels, field).tolist()


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("policy", [None, "epsilon:0.3"])
def test_tables_match_single_state_queries(suites, name, policy):
    suite, rng = suites(name), random.Random(0)
    single = fairgrid.Oracle(suite)
    for table in list(fairgrid.Oracle(suite).tables("train", 0.95, policy))[:3]:
        assert table.state(table.root) == suite.task(table.task_id).initial_state
        for _ in range(20):
            node, step = rng.choice(table.nodes), rng.randrange(len(table.values))
            state = table.state(node, step)
            assert table.values[step, node] == single.value(state, 0.95, policy)
            assert table.q_values(step)[node].tolist() == list(single.q_values(state, 0.95, policy).values())


def test_converged_values_apply_to_any_budget(suites):
    suite = suites("courier")
    oracle, state = fairgrid.Oracle(suite), suite.candidates[0].initial_state
    far, near = state | {"max_steps": 5000}, state | {"max_steps": 5000, "step_count": 4991}
    assert oracle.q_values(near) == oracle.q_values(state)
    assert oracle.value(far) == pytest.approx(0.7 - 0.1 * oracle.distance(state))


def time_dependent_policy(state):
    """Return probabilities that depend on the step count and direction, and include invalid replies."""
    forward = 0.3 + 0.4 * (state["step_count"] % 2)
    return {"forward": forward, ("right" if state["agent_dir"] == 0 else "left"): 0.9 - forward, None: 0.1}


def test_a_functions_value_equals_monte_carlo_in_farama(suites):
    suite, rng = suites("lava"), random.Random(0)
    oracle = fairgrid.Oracle(suite)
    task = max(
        suite.candidates, key=lambda task: oracle.value(task.initial_state, 0.9, time_dependent_policy)
    )
    env, returns = fairgrid.restore_native(task.initial_state), []
    for _ in range(3000):
        env.agent_pos, env.agent_dir, env.step_count, ended = (1, 1), 0, 0, False
        while not ended:
            probabilities = time_dependent_policy({"step_count": env.step_count, "agent_dir": env.agent_dir})
            name = rng.choices(list(probabilities), probabilities.values())[0]
            _, reward, *flags, _ = env.step(env.actions[name or "done"])
            ended = any(flags)
        returns.append(reward * 0.9 ** (env.step_count - 1))
    error = np.std(returns) / math.sqrt(len(returns))
    assert 0 < error < np.mean(returns) / 8
    assert oracle.value(task.initial_state, 0.9, time_dependent_policy) == pytest.approx(
        np.mean(returns), abs=3.5 * error
    )


@pytest.mark.parametrize(
    ("name", "policy"), [("lava", time_dependent_policy), ("courier", "uniform"), ("drop", "epsilon:0.1")]
)
def test_mean_sampled_return_matches_policy_value(suites, name, policy):
    oracle = fairgrid.Oracle(suites(name))
    task_ids = oracle.suite.candidates.task_ids[:3]
    labels = oracle.label_all(oracle.sample(policy, task_ids, 4000), policy=policy)
    assert labels.outcome.all()
    return_errors = np.add.reduceat(labels.reward, labels.offsets[:-1]) - labels.value[labels.offsets[:-1]]
    assert abs(return_errors.mean()) < 3.5 * return_errors.std() / math.sqrt(len(return_errors))
    np.testing.assert_allclose(
        np.add.reduceat(labels.advantage, labels.offsets[:-1]), return_errors, atol=1e-10
    )


def test_a_sample_depends_only_on_its_seed_task_and_number(doorkey, oracle):
    def rows(tasks, rollouts, seed):
        return list(fairgrid.Oracle(doorkey).sample("epsilon:0.5", tasks, rollouts, seed).rows())

    alone = doorkey["validation"].task_ids[5:6]
    assert rows("validation", 3, 1)[15:17] == rows(alone, 2, 1) != rows(alone, 2, 2)


def test_state_policy_is_uncached_and_sees_only_reachable_states(doorkey, oracle):
    state, probabilities, seen = doorkey["train"][0].initial_state | {"step_count": 30}, [0.2] * 5, []

    def policy(state):
        seen.append(state)
        return np.array(probabilities, np.float32)

    assert oracle.value(state, policy=policy) == pytest.approx(
        oracle.value(state, policy="uniform"), rel=1e-12
    )
    assert {each["step_count"] for each in seen} == set(range(30, 64))
    call_count, seen[:], probabilities[:] = len(seen), [], [1, 0, 0, 0, 0]
    assert oracle.value(state, policy=StatePolicy(policy, uses_time=False)) == 0
    assert oracle.value(state, policy=policy) == 0
    assert 0 < len(seen) - call_count <= len(oracle.table(doorkey["train"][0].task_id).nodes)


@pytest.mark.parametrize(
    "output", [[1, 1, 0, 0, 0], [math.nan] * 5, [2, -1, 0, 0, 0], [1], {"up": 1}, 3, "right"]
)
def test_invalid_probabilities_are_rejected(doorkey, oracle, output):
    with pytest.raises(InputError, match="the policy <lambda>"):
        oracle.value(doorkey["train"][0].initial_state, policy=lambda state: output)


def test_the_end_of_the_budget(doorkey, oracle):
    task = doorkey["validation"][0]
    solution = oracle.solution(task.initial_state)
    spare_steps = 64 - len(solution)
    last_step_win = oracle.label(task.task_id, [None] * spare_steps + solution)
    assert last_step_win.outcome.tolist() == [SUCCESS | TERMINATED | TRUNCATED]
    assert last_step_win.reward[-1] == last_step_win.value[-1] == 1 - 0.9 * (64 / 64)
    assert (
        (last_step_win.advantage[:spare_steps] < 0).all()
        and not last_step_win.advantage[spare_steps:].any()
        and last_step_win.decisive.all()
    )
    late = oracle.label(task.task_id, [None] * (spare_steps + 1) + solution[:-1])
    assert late.advantage[spare_steps] == -last_step_win.reward[-1] and not late.success
    assert not late.value[spare_steps + 1 :].any() and not late.decisive[spare_steps + 1 :].any()

    unwinnable, truncated = (task.initial_state | {"step_count": count} for count in (spare_steps + 1, 64))
    assert oracle.optimal_actions(unwinnable) == list(oracle.actions)
    assert oracle.optimal_actions(truncated) == []
    assert oracle.distance(unwinnable) == oracle.distance(truncated) == len(solution)


@pytest.mark.parametrize("name", SMALL)
def test_terminal_states_have_zero_value(suites, name):
    suite = suites(name)
    oracle, task = fairgrid.Oracle(suite), suite.candidates[0]
    for seed in range(12):
        state = sample_episode(suite, task, seed, epsilon=seed % 2)[2][-1]
        for policy in None, "uniform", lambda state: 1 / 0:
            assert oracle.value(state, policy=policy) == 0
            assert set(oracle.q_values(state, policy=policy).values()) == {0}
        assert oracle.optimal_actions(state) == []
        if suite.world.get_outcome(state) & TERMINATED:
            assert oracle.distance(state) == (0 if suite.world.get_outcome(state) & SUCCESS else None)


def test_a_tiny_discount_still_prefers_the_shortest_win(doorkey, oracle):
    state = doorkey["validation"][0].initial_state
    assert oracle.optimal_actions(state, 1e-30) == oracle.optimal_actions(state) == ["forward"]


def test_only_tables_and_policy_values_need_a_small_world(suites, monkeypatch):
    monkeypatch.setattr(search, "MAX_NODES", 2**18)
    oracle = fairgrid.Oracle(suites("huge"))
    task = oracle.suite.candidates[0]
    assert oracle.distance(task.initial_state) == task.metadata["shortest_length"]
    with pytest.raises(LimitError, match="distances and optimal values work"):
        oracle.value(task.initial_state, policy="uniform")


def test_oversized_table_raises_limit_error(doorkey, monkeypatch):
    monkeypatch.setattr(oracle_mdp, "MAX_TABLE_CELLS", 1000)
    with pytest.raises(LimitError, match="limit of 1,000 entries"):
        fairgrid.Oracle(doorkey).table(doorkey["train"][0].task_id)


def test_graph_and_cache_sizes_do_not_change_values(doorkey, oracle, monkeypatch):
    episodes = oracle.sample("epsilon:0.5", "validation")
    expected = oracle.label_all(episodes, policy="uniform").advantage
    monkeypatch.setattr(oracle_graphs, "_TARGET_GRAPH_CELLS", 2**17)
    monkeypatch.setattr(oracle_graphs, "_MAX_CACHED_CELLS", 2**19)
    small_cache_oracle = fairgrid.Oracle(doorkey)
    for _ in range(2):
        assert (
            small_cache_oracle.label_all(episodes, policy="uniform").advantage.tolist() == expected.tolist()
        )


def test_invalid_arguments_are_rejected(doorkey, oracle):
    task = doorkey["train"][0]
    state, solution = task.initial_state, oracle.solution(task.initial_state)
    for method in oracle.distance, oracle.value, oracle.optimal_actions:
        for impossible in state | {"agent_pos": [0, 0]}, state | {"step_count": 65}, None:
            with pytest.raises(InputError):
                method(impossible)
    for gamma in -0.1, 1.1, math.nan, "1":
        with pytest.raises(InputError, match="gamma must be"):
            oracle.q_values(state, gamma)
    for policy in "greedy", "epsilon:2", "epsilon:nan", "epsilon":
        with pytest.raises(InputError):
            oracle.value(state, policy=policy)
    for actions, message in ([*solution, "left"], "ends with action 16, but 17"), (["drop"], "'drop' is not"):
        with pytest.raises(InputError, match=message):
            oracle.label(task.task_id, actions)


def test_a_world_without_exact_values_is_refused():
    with pytest.raises(UnsupportedError, match="no exact values"):
        fairgrid.Oracle("memory-maze-9x9")


def test_empty_inputs(doorkey, oracle):
    assert oracle.batch([]).q_values.shape == (0, 5)
    assert len(oracle.label_all([])) == len(oracle.sample("uniform", [])) == 0
    assert oracle.label(doorkey["train"][0].task_id, [], every_action=True).q_values.shape == (0, 5)


def test_values_match_across_threads_and_pickling(doorkey, oracle):
    states = list(doorkey["validation"].states)
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(pickle.loads(pickle.dumps(oracle)).q_values, states))
    assert [list(q.values()) for q in actual] == oracle.batch(states).q_values.tolist()
