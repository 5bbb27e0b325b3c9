"""The contract of every world, tested on each shipped suite and on a minimal `FunctionalWorld`."""

import copy
import hashlib
import io
import json
import pickle
import random
from typing import get_args

import msgspec
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from PIL import Image

import fairgrid
from fairgrid.errors import EpisodeError, InputError, LimitError, UnsupportedError
from fairgrid.suite.audit import audit_suite
from fairgrid.suite.shipped import list_shipped_suites
from fairgrid.suite.tasks import get_solution_length
from fairgrid.worlds.base import SUCCESS, TRUNCATED, SimilarityLevel, TileRenderer, encode_canonical_json
from fairgrid.worlds.registry import infer_world
from fairgrid.worlds.solver import require_solver
from worlds.corridor import Corridor

SUITES = [
    pytest.param(name, marks=[pytest.mark.needs("memory_maze")] * name.startswith("memory-maze"))
    for name in (*list_shipped_suites(), Corridor.kind)
]


@pytest.fixture(scope="module", params=SUITES)
def suite(request, tmp_path_factory):
    if request.param == Corridor.kind:
        return fairgrid.build_suite(tmp_path_factory.mktemp("suite"), "corridor", seeds=range(300), workers=1)
    return fairgrid.load_suite(request.param)


def run_rollout(env, actions):
    steps = []
    for action in actions:
        steps.append(env.step(action))
        if steps[-1][2] or steps[-1][3]:
            break
    return steps


def sample_actions(suite, count, seed=0):
    return random.Random(seed).choices(range(len(suite.world.actions)), k=count)


def test_rows_match_their_states(suite):
    world = suite.world
    assert pickle.loads(pickle.dumps(world)).identity == world.identity
    for task in suite["validation"][:5]:
        state = task.initial_state
        assert hashlib.sha256(encode_canonical_json(state)).hexdigest() == task.task_id
        assert world.encode_state(state) == encode_canonical_json(state)
        assert world.get_outcome(state) == 0
        for value, schema in (
            (state, world.columns.state_type),
            (world.columns.get_features(state), world.columns.features_type),
        ):
            assert json.loads(msgspec.json.encode(msgspec.convert(value, schema))) == value
        frame = world.draw(state)
        assert hashlib.sha256(frame).hexdigest() == task.metadata["image_sha256"]
        assert np.array_equal(Image.open(io.BytesIO(world.encode_png(state))).convert("RGB"), frame)
        if not world.config.get("mixed_sizes"):  # otherwise the suite pads each image to one size
            assert np.array_equal(infer_world(state).draw(state), frame)


def test_similarity_levels_are_nested_and_separate_tasks(suite):
    world, states = suite.world, [task.initial_state for task in suite["validation"][:32]]
    keys = {
        level: [world.get_similarity_key(state, level) for state in states]
        for level in get_args(SimilarityLevel)
    }
    extended_states = [state | {"max_steps": state["max_steps"] + 1} for state in states]
    assert [world.get_similarity_key(state, "scene") for state in extended_states] == keys["scene"]
    assert len(set(keys["group"])) > 1 and len(set(keys["scene"])) > 1
    for finer, coarser in (("scene", "board"), ("board", "layout")):  # the finer key determines the coarser
        assert len(set(zip(keys[finer], keys[coarser], strict=True))) == len(set(keys[finer]))


def test_node_keys_ignore_only_the_step_count(suite):
    world, state = suite.world, suite["validation"][0].initial_state
    simulator = world.make_simulator([], 1, world.spec.cheapest_observation)
    simulator.set_state(0, state | {"step_count": 1})
    assert simulator.get_node_key(0) == world.get_node_key(state)
    successor_keys = set()
    for action in range(len(world.actions)):
        simulator.set_state(0, state)
        simulator.step_one(action)
        assert simulator.get_node_key(0) == world.get_node_key(simulator.get_state(0))
        successor_keys.add(simulator.get_node_key(0))
    assert len(successor_keys) > 1


def test_splits_share_no_task_or_group(suite):
    overlap = audit_suite(suite)
    assert overlap["task"].shared == overlap["group"].shared == 0 < overlap["group"].total


def test_every_observation_type_passes_check_env(suite):
    # A world without a solver runs a physics engine, whose resets are slow.
    for observation in suite.world.observations[: None if suite.world.solver else 1]:
        with fairgrid.make(suite, "validation", observation) as env:
            check_env(env, skip_close_check=True)


def test_a_state_restores_pickles_and_copies_exactly(suite):
    with fairgrid.make(suite, "validation") as env, fairgrid.make(suite, "train") as restored_env:
        env.reset(seed=0)
        first_action = suite.reference_solutions()[env.task_id][0] if suite.world.solver else 0
        if any(env.step(first_action)[2:4]):
            env.reset(seed=0)
        observation, *_ = env.skip()
        observation_copy = copy.deepcopy(observation)
        env.render()
        restored_env.reset(seed=1)
        options = {"state": json.loads(json.dumps(env.get_state()))}
        assert data_equivalence(restored_env.reset(options=options)[0], observation, exact=True)
        clones = [restored_env, copy.deepcopy(env), pickle.loads(pickle.dumps(env))]
        actions = sample_actions(suite, 12)
        expected = [step[:4] for step in run_rollout(env, actions)]
        for clone in clones:
            assert data_equivalence([step[:4] for step in run_rollout(clone, actions)], expected, exact=True)
            assert clone.get_state() == env.get_state() != options["state"]
        assert env.anchor() == fairgrid.anchor_key(env.task_id, env.get_state())
        assert data_equivalence(observation, observation_copy, exact=True)  # later steps did not modify it


def test_the_vector_env_matches_the_single_env(suite):
    actions = sample_actions(suite, 10)
    envs = fairgrid.make_vec(suite, 2, "validation", autoreset_mode="disabled")
    envs.reset(options={"index": [0, 1]})
    with fairgrid.make(suite, "validation") as env:
        env.reset(options={"index": 1})
        for action, (observation, *result, info) in zip(actions, run_rollout(env, actions), strict=False):
            observations, *results, infos = envs.step([0, action])
            assert data_equivalence(observations[1], observation, exact=True)
            assert [column[1] for column in results] == result
            assert info == {key: infos[key][1] for key in ("task_id", "success", "is_success")}
            if results[1][0] and not any(result[1:]):
                envs.reset(options={"reset_mask": np.array([True, False])})
        assert envs.get_state(1) == env.get_state()
    envs.close()


def test_tiled_images_equal_the_rendered_images(suite):
    def assemble_images(tiled):
        count, rows, _ = tiled.scenes.shape
        return tiled.tiles[tiled.scenes].swapaxes(2, 3).reshape(count, rows * tiled.tiles.shape[1], -1, 3)

    simulator = suite.world.make_simulator(suite["validation"].states, 2, "rgb")
    simulator.start(np.arange(2), np.array([3, 1]))
    assert isinstance(simulator, TileRenderer) == (suite.world.kind in ("minigrid", "robocourier"))
    if isinstance(simulator, TileRenderer):
        assert np.array_equal(assemble_images(simulator.get_tiled_frame(1))[0], simulator.render(1))
        tiled = simulator.get_tiled_observations()
        assert tiled or suite.world.config["mixed_sizes"]
        if tiled:
            assert np.array_equal(assemble_images(tiled), simulator.observe())


def test_the_step_limit_truncates_and_invalid_input_is_rejected(suite):
    state = suite["validation"][0].initial_state
    with fairgrid.make(suite, observation=suite.world.spec.cheapest_observation) as env:
        for invalid_state, field in (
            (state | {"step_count": -1}, "step_count"),
            (state | {"surplus": 1}, "surplus"),
            ({key: value for key, value in state.items() if key != "max_steps"}, "max_steps"),
        ):
            with pytest.raises(InputError, match=field):
                env.reset(options={"state": invalid_state})
        env.reset(options={"state": state | {"step_count": state["max_steps"] - 1}})
        with pytest.raises(InputError, match="action"):
            env.step(len(suite.world.actions))
        assert suite.world.get_outcome(env.get_state()) == 0
        assert env.skip()[2:4] == (False, True)
        assert suite.world.get_outcome(env.get_state()) == TRUNCATED
        with pytest.raises(EpisodeError):
            env.step(0)


def assert_graph_matches_rollout(world, graph, env, actions):
    node, max_steps = graph.roots[0], env.get_state()["max_steps"]
    for step_count, (_, reward, *_, info) in enumerate(run_rollout(env, actions), 1):
        action = actions[step_count - 1]
        expected_reward, node = graph.reward[node, action], graph.successor[node, action]
        assert info["success"] == bool(graph.outcome[node] & SUCCESS)
        win_reward = world.solver.compute_win_reward(step_count, max_steps)
        assert reward == expected_reward + info["success"] * win_reward


def test_solutions_succeed_and_graph_rewards_match_the_env(suite):
    world = suite.world
    if not world.solver:
        with pytest.raises(UnsupportedError, match="no exact values"):
            require_solver(world)
        return
    env = fairgrid.make(suite, "validation", world.spec.cheapest_observation)
    solutions, graph_count = suite.reference_solutions(), 0
    for index, task in enumerate(suite["validation"][:12]):
        solution = world.solver.best_win(task.initial_state).actions
        assert len(solution) == len(solutions[task.task_id]) == get_solution_length(task.metadata)
        env.reset(options={"index": index})
        successes = [step[-1]["success"] for step in run_rollout(env, solution)]
        assert successes == [False] * (len(solution) - 1) + [True]
        try:
            graph = world.solver.build_graph([task.initial_state], 50_000)
        except LimitError:  # objects that can be dropped on any cell multiply the states
            assert "drop" in world.actions
            continue
        graph_count += 1
        assert solution == solutions[task.task_id]
        for actions in (sample_actions(suite, 40, index), solution):
            env.reset(options={"index": index})
            assert_graph_matches_rollout(world, graph, env, actions)
    if not graph_count:
        pytest.skip("the solutions succeed, but every graph has more than 50,000 states")


def test_the_oracle_policy_is_evaluated_and_reported(suite, tmp_path):
    options = {"tasks": 8} if suite.world.solver else {"tasks": 1, "engine": "fast"}
    summary = fairgrid.run_eval(suite, policy="oracle", out=tmp_path, **options)
    (run,) = fairgrid.report_runs(tmp_path)["runs"]
    assert run["mean_reward"] == summary["mean_reward"] > 0
    if suite.world.solver:
        assert run["success_rate"] == 1
        assert run["estimates"]["regret"]["mean"] == pytest.approx(0, abs=1e-9)
