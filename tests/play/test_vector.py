import multiprocessing
import tracemalloc
from collections import Counter

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import fairgrid
from fairgrid.errors import EpisodeError, InputError


class FixedTaskWrapper(gymnasium.Wrapper):
    """A single env that plays the task that the vector env assigned to its slot."""

    task_id = None

    def reset(self, **_):
        return self.env.reset(options={"task_id": self.task_id})


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_autoreset_matches_sync_vector_env(mode, copy):
    arguments = {"suite": fairgrid.load_suite("lava-crossing"), "observation": "rgb", "tile_size": 3}
    vector_env = fairgrid.make_vec(num_envs=6, autoreset_mode=mode, copy=copy, **arguments)
    sync_env = SyncVectorEnv([lambda: FixedTaskWrapper(fairgrid.make(**arguments))] * 6, autoreset_mode=mode)
    rng, episode_count = np.random.default_rng(0), 0

    def call_both(call):
        result = call(vector_env)
        for wrapper, task_id in zip(sync_env.envs, vector_env.task_ids, strict=True):
            wrapper.task_id = task_id
        return result, call(sync_env)

    call_both(lambda envs: envs.reset(seed=0))
    for actions in rng.choice(3, (300, 6), p=[0.2, 0.2, 0.6]):
        (*actual, info), (*expected, expected_info) = call_both(
            lambda envs, actions=actions: envs.step(actions)
        )
        assert all(np.array_equal(a, b) for a, b in zip(actual, expected, strict=True))
        assert all(np.array_equal(info[key], expected_info[key]) for key in ("success", "is_success"))
        task_ids = vector_env.task_ids if mode is AutoresetMode.SAME_STEP else info["task_id"]
        assert np.array_equal(task_ids, expected_info["task_id"])
        ended = actual[2] | actual[3]
        episode_count += ended.sum()
        if mode is AutoresetMode.SAME_STEP and ended.any():
            assert np.array_equal(info["_final_obs"], ended)
            assert np.array_equal(
                np.stack(info["final_obs"][ended]), np.stack(expected_info["final_obs"][ended])
            )
            assert list(info["final_info"]["task_id"][ended]) == list(
                expected_info["final_info"]["task_id"][ended]
            )
        if mode is AutoresetMode.DISABLED and ended.any():
            (first, _), (second, _) = call_both(
                lambda envs, ended=ended: envs.reset(options={"reset_mask": ended})
            )
            assert np.array_equal(first, second)
    assert episode_count > 30


def collect_finished_tasks(envs):
    """Return the ids of the tasks that each env finished, in order."""
    rng, played = np.random.default_rng(0), [[] for _ in range(envs.num_envs)]
    envs.reset(seed=0)
    for _ in range(3000):
        _, _, terminated, truncated, info = envs.step(rng.integers(3, size=envs.num_envs))
        ended = terminated | truncated
        for slot in np.flatnonzero(ended):
            played[slot].append(info.get("final_info", info)["task_id"][slot])
        if envs.autoreset_mode is AutoresetMode.DISABLED and not envs.finished:
            envs.reset(options={"reset_mask": ended})
        if envs.finished:
            break
    return played


@pytest.mark.parametrize("mode", ["next_step", "same_step", "disabled"])
@pytest.mark.parametrize(("size", "group_size"), [(7, 1), (300, 1), (24, 4)])
def test_single_pass_plays_each_task_once_per_group_member(mode, size, group_size):
    envs = fairgrid.make_vec(
        "lava-crossing", size, "validation", "view", order="once", group_size=group_size, autoreset_mode=mode
    )
    played = collect_finished_tasks(envs)
    assert envs.finished
    assert Counter(task for tasks in played for task in tasks) == dict.fromkeys(
        envs.tasks.task_ids, group_size
    )
    assert not envs.step(np.zeros(size, int))[1].any()
    with pytest.raises(EpisodeError, match="played once"):
        envs.reset()


def test_group_members_share_the_task_sequence():
    envs = fairgrid.make_vec("lava-crossing", 8, observation="view", group_size=4)
    played = [tasks[:40] for tasks in collect_finished_tasks(envs)]
    assert played[:4] == [played[0]] * 4 and played[4:] == [played[4]] * 4 and played[0] != played[4]
    assert len(set(played[0])) > 30
    assert len(set(envs.reset()[1]["task_id"][:4])) == 1
    assert [tasks[:40] for tasks in collect_finished_tasks(envs)] == played


def test_sampling_is_uniform():
    envs = fairgrid.make_vec(num_envs=25_600, split="validation", observation="view")
    counts = Counter(envs.reset(seed=0)[1]["task_id"]).values()
    assert len(counts) == 256
    assert sum((count - 100) ** 2 / 100 for count in counts) < 330  # chi-squared, p = 0.001


def test_reset_selects_tasks_and_states(doorkey):
    envs, ids = fairgrid.make_vec(num_envs=4, observation="grid", group_size=2), doorkey["train"].task_ids
    assert list(envs.reset(options={"index": np.array([3, 5])})[1]["task_id"]) == [
        ids[3],
        ids[3],
        ids[5],
        ids[5],
    ]
    assert list(envs.reset(options={"task_id": ids[8]})[1]["task_id"]) == [ids[8]] * 4
    observations, *_, info = envs.step([0, 1, 2, 0])
    states, anchors = envs.get_state(), envs.anchors()
    assert anchors[0] == anchors[3] != anchors[1]
    envs.reset(seed=0)
    assert np.array_equal(envs.reset(options={"state": states, "task_id": info["task_id"]})[0], observations)
    assert envs.anchors() == anchors
    with pytest.raises(InputError, match=r"index must have 1 value, .* got 3"):
        envs.reset(options={"index": [1, 2, 3]})


def test_success_is_rewarded_once_without_autoreset(doorkey):
    envs = fairgrid.make_vec(num_envs=1, observation="view", autoreset_mode="disabled")
    envs.reset(options={"index": 0})
    actions = [*doorkey.world.solver.solve(envs.get_state(0)), 0, 0, 2, 0, 0, 2]
    steps = [envs.step([action]) for action in actions]
    assert [step[1][0] for step in steps if step[1][0]] == [1 - 0.9 * (16 / 64)]
    assert steps[-1][2][0] and envs.get_state(0)["step_count"] == 16


@pytest.mark.parametrize(
    "actions", [[0, 5], [-1, 0], [0], [0.0, 1.0], [[0, 1]], np.array([0, 2**63], np.uint64)]
)
def test_invalid_actions_are_rejected_before_any_step(actions):
    envs = fairgrid.make_vec(num_envs=2, observation="view")
    envs.reset(seed=0)
    with pytest.raises(InputError):
        envs.step(actions)
    assert [state["step_count"] for state in envs.get_state()] == [0, 0]


def test_copy_false_reuses_unreferenced_frame_buffers():
    envs = fairgrid.make_vec(num_envs=2, copy=False)
    frames, _ = envs.reset(seed=0)
    tracemalloc.start()
    for _ in range(20):
        frames, *_ = envs.step([0, 1])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.reset_peak()
    baseline_bytes = tracemalloc.get_traced_memory()[0]
    frames, *_ = envs.step([0, 1])
    step_bytes = tracemalloc.get_traced_memory()[1] - baseline_bytes
    tracemalloc.stop()
    assert peak_bytes > frames.nbytes > 10 * step_bytes
    assert not frames.flags.writeable


@pytest.mark.parametrize("suite", ["doorkey-8x8", "robocourier"])
def test_copy_false_never_modifies_a_referenced_observation(suite):
    for observation in set(fairgrid.load_suite(suite).world.observations) - {"text"}:
        histories = []
        for copy in True, False:
            envs = fairgrid.make_vec(suite, 2, observation=observation, copy=copy)
            envs.reset(seed=0)
            # Only a view of each batch stays referenced.
            histories.append([envs.step([step % 3, step % 2])[0][1][::-1] for step in range(8)])
        assert np.array_equal(*histories), observation


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_threaded_step_matches_single_env_and_survives_fork():
    envs = fairgrid.make_vec(num_envs=16_384, observation="view")
    envs.reset(options={"index": 0})
    single = fairgrid.make(observation="view")
    single.reset(options={"index": 0})

    def assert_step_matches():
        assert (envs.step(np.zeros(16_384, np.int32))[0] == single.step(0)[0]).all()

    assert_step_matches()
    child = multiprocessing.get_context("fork").Process(target=assert_step_matches, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_symbolic_env_takes_under_2_kb(doorkey):
    fairgrid.make_vec(doorkey, 2, observation="view").reset()
    tracemalloc.start()
    envs = fairgrid.make_vec(doorkey, 50_000, observation="view")
    envs.reset(seed=0)
    envs.step(np.zeros(50_000, int))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak / 50_000 < 2048


def test_frame_memory_limit_is_enforced():
    with pytest.raises(InputError, match="limit of 4 GiB"):
        fairgrid.make_vec(num_envs=16_384).reset()
