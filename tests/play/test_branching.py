import pickle

import gymnasium
import numpy as np
import pytest

import fairgrid
from fairgrid.errors import InputError
from fairgrid.play.vector import VectorTaskEnv
from fairgrid.suite.shipped import list_shipped_suites

SUITES = [("doorkey-8x8", "view"), ("lava-crossing", "grid"), ("robocourier", "vector")]


def run_random_steps(envs, steps, seed=0):
    rng, transitions = np.random.default_rng(seed), []
    for _ in range(steps):
        *arrays, info = envs.step(rng.integers(len(envs.action_names), size=envs.num_envs))
        task_ids = envs.task_ids if isinstance(envs, VectorTaskEnv) else info["task_id"]
        transitions.append([*(array.tolist() for array in arrays), task_ids.tolist()])
    return transitions


@pytest.mark.parametrize("seed", [0, list(range(6))])
@pytest.mark.parametrize("mode", ["next_step", "same_step", "disabled"])
@pytest.mark.parametrize(("suite", "observation"), SUITES)
def test_restored_batch_repeats_its_trajectory(suite, observation, mode, seed):
    envs = fairgrid.make_vec(suite, 6, "validation", observation, autoreset_mode=mode)
    envs.reset(seed=seed)
    before = run_random_steps(envs, 64)[-1]
    snapshot = pickle.loads(pickle.dumps(envs.snapshot()))
    first = run_random_steps(envs, 150)
    assert envs.restore(snapshot)[0].tolist() == before[0]
    assert run_random_steps(envs, 150) == first


@pytest.mark.parametrize(("suite", "observation"), SUITES)
def test_snapshot_restores_to_any_slot_of_any_env(suite, observation):
    envs = fairgrid.make_vec(suite, 6, "validation", observation)
    envs.reset(seed=1)
    run_random_steps(envs, 5)
    states, anchors, snapshot = envs.get_state(), envs.anchors(), envs.snapshot()
    envs.restore(snapshot[[5, 5, 0, 1, -2, 2]])
    assert envs.get_state() == [states[slot] for slot in (5, 5, 0, 1, 4, 2)]
    envs.restore(envs.snapshot([2]), slots=[0, 5])
    assert envs.anchors() == [anchors[slot] for slot in (0, 5, 0, 1, 4, 0)]

    other = fairgrid.make_vec(suite, 4, "validation", "text", group_size=2)
    other.reset(seed=2)
    _, info = other.restore(snapshot[1:3])
    assert other.get_state() == [states[1], states[1], states[2], states[2]]
    assert other.anchors()[3] == anchors[2] == fairgrid.anchor_key(info["task_id"][3], states[2])


def test_invalid_snapshot_is_rejected_without_side_effects():
    envs, other = (
        fairgrid.make_vec(suite, 4, "validation", "view") for suite in ("doorkey-8x8", "multiroom")
    )
    envs.reset(seed=0), other.reset(seed=0)
    states, snapshot = envs.get_state(), envs.snapshot()
    for invalid, message in (
        (other.snapshot(), "another world"),
        (snapshot[:3], "per group or slot, got 3"),
        (states, "must be a Snapshot, got list"),
    ):
        with pytest.raises(InputError, match=message):
            envs.restore(invalid)
    with pytest.raises(InputError, match="must select from 4 episodes"):
        envs.restore(snapshot[0], slots=[4])
    assert envs.get_state() == states


def test_seed_list_matches_sync_vector_env():
    envs = fairgrid.make_vec("doorkey-8x8", 3, "validation", "view")
    reference = gymnasium.vector.SyncVectorEnv(
        [lambda: fairgrid.make("doorkey-8x8", "validation", "view")] * 3
    )
    reference.action_names = envs.action_names
    for seeds in [7, 3, 7], np.array([1, 2, 3]).tolist(), [None, 5, None]:
        assert np.array_equal(envs.reset(seed=seeds)[0], reference.reset(seed=seeds)[0])
        assert run_random_steps(envs, 140) == run_random_steps(reference, 140)
    with pytest.raises(InputError, match=r"seed must have 1 value, or 1 per group or env \(1, 3, 3\), got 2"):
        envs.reset(seed=[1, 2])


@pytest.mark.parametrize("mode", ["next_step", "same_step"])
@pytest.mark.parametrize(("suite", "observation"), [*SUITES, ("doorkey-8x8", "egocentric")])
def test_step_writes_into_out_arrays(suite, observation, mode):
    reference, envs = (
        fairgrid.make_vec(suite, 3, "validation", observation, autoreset_mode=mode) for _ in "ab"
    )
    first = reference.reset(seed=0)[0]
    envs.reset(seed=0)
    out = np.empty_like(first), np.empty(3, np.float32), np.empty(3, bool), np.empty(3, np.float32)
    for actions in np.random.default_rng(0).integers(3, size=(70, 3)):
        assert envs.step(actions, out)[0] is out[0]
        for expected, actual in zip(reference.step(actions), out, strict=False):
            assert np.array_equal(expected.astype(actual.dtype), actual)
    for invalid in out[0][:2], out[0].astype(np.float16), np.asfortranarray(out[0]):
        with pytest.raises(InputError, match=r"out\[0\] must be a writable C-contiguous .* got .* of shape"):
            envs.step(actions, (invalid, *out[1:]))


@pytest.mark.parametrize("observation", ["rgb", "view"])
def test_frame_stack_never_receives_a_reused_buffer(observation):
    stacks = []
    for copy in True, False:
        env = gymnasium.wrappers.FrameStackObservation(fairgrid.make(observation=observation, copy=copy), 4)
        env.reset(seed=0)
        stacks.append([env.step(0)[0] for _ in range(3)][-1])
    assert np.array_equal(*stacks)
    assert len({frame.tobytes() for frame in stacks[1]}) > 1


@pytest.mark.parametrize(
    "suite", [name for name in list_shipped_suites() if not name.startswith("memory-maze")]
)
def test_uncopied_state_and_text_observation_match_the_copied_state(suite):
    envs, rng = fairgrid.make_vec(suite, 8, "validation", "text"), np.random.default_rng(0)
    envs.reset(seed=0)
    solutions = [envs.world.solver.best_win(state).actions for state in envs.get_state()]
    for step in range(40):
        texts = envs.step(
            [solution[step] if step < len(solution) else rng.integers(4) for solution in solutions]
        )[0]
        states = envs.get_state()
        assert list(texts) == list(map(envs.world.narrator.describe, states))
        assert [envs.simulator.get_state(slot, copy=False) for slot in range(8)] == states
