"""The JAX and PyTorch envs against Farama's MiniGrid and against `make_vec`."""

import itertools

import numpy as np
import pytest
from minigrid.wrappers import RGBImgObsWrapper

import fairgrid
from custom_worlds import KeyBonus
from fairgrid.errors import InputError, LimitError, UnsupportedError
from fairgrid.play.accelerators.table_env import TableEnv

TASK_COUNT = 6


class JaxDriver:
    def __init__(self, *arguments, **options):
        import jax

        self.env = fairgrid.make_jax(*arguments, **options)
        self._step = jax.jit(jax.vmap(type(self.env).step, (None, 0, 0)))

    def reset(self, count, seed=0, index=None):
        import jax

        keys = jax.random.split(jax.random.key(seed), count)
        return jax.vmap(self.env.reset)(keys, None if index is None else np.array(index))

    def step(self, state, actions):
        return self._step(self.env, state, actions)


class TorchDriver:
    def __init__(self, *arguments, **options):
        self.env = fairgrid.make_torch(*arguments, **options)
        self.reset = self.env.reset

    def step(self, state, actions):
        import torch

        return self.env.step(state, torch.as_tensor(actions))


class TorchOperatorDriver(TorchDriver):
    """Uses the tensor-operator path, as a GPU and `torch.compile` do."""

    def step(self, state, actions):
        import torch

        return TableEnv.step(self.env, state, torch.as_tensor(actions))


@pytest.fixture(
    params=[
        pytest.param(JaxDriver, marks=pytest.mark.needs("jax")),
        pytest.param(TorchDriver, marks=pytest.mark.needs("torch")),
        pytest.param(TorchOperatorDriver, marks=pytest.mark.needs("torch")),
    ]
)
def make_driver(request):
    return request.param


def build_action_sequences(suite, rng, steps):
    """Return shortest solutions for odd tasks, and a solution prefix and random actions for the others."""
    rows = []
    for task_index, task in enumerate(suite["validation"][:TASK_COUNT]):
        solution = suite.world.solver.solve(task.initial_state)
        rows.append(
            [
                *solution[: None if task_index % 2 else -2],
                *rng.integers(len(suite.world.actions), size=steps),
            ][:steps]
        )
    return np.array(rows).T


@pytest.mark.parametrize("observation", ["view", "rgb"])
@pytest.mark.parametrize("name", ["doorkey-8x8", "lava-crossing"])
def test_transitions_match_minigrid(make_driver, name, observation):
    suite = fairgrid.load_suite(name)
    driver = make_driver(suite, "validation", observation, tasks=TASK_COUNT, autoreset_mode="disabled")
    natives = [fairgrid.restore_native(task.initial_state) for task in suite["validation"][:TASK_COUNT]]
    if observation == "rgb":
        natives = [RGBImgObsWrapper(native, 8) for native in natives]
    state, first = driver.reset(TASK_COUNT, index=range(TASK_COUNT))
    assert np.array_equal(first, [native.reset()[0]["image"] for native in natives])
    active_slots, success_count = set(range(TASK_COUNT)), 0
    for actions in build_action_sequences(suite, np.random.default_rng(0), 70):
        state, step = driver.step(state, actions)
        actual = [np.asarray(array) for array in step[:4]]
        for slot in sorted(active_slots):
            expected_observation, reward, *flags, _ = natives[slot].step(
                suite.world.spec.native_actions[actions[slot]]
            )
            assert np.array_equal(actual[0][slot], expected_observation["image"])
            assert [array[slot] for array in actual[1:]] == [np.float32(reward), *flags]
            active_slots -= {slot} if any(flags) else set()
            success_count += reward > 0
    assert success_count >= TASK_COUNT // 2


@pytest.mark.parametrize("mode", ["next_step", "same_step", "disabled"])
@pytest.mark.parametrize(("name", "observation"), [("doorkey-8x8", "grid"), ("robocourier", "vector")])
def test_autoreset_modes_match_the_single_env(make_driver, name, observation, mode):
    driver = make_driver(name, "validation", observation, tasks=1, autoreset_mode=mode)
    single = fairgrid.make(name, "validation", observation)
    state, _ = driver.reset(1)
    expected_observation, done, ends = single.reset(options={"index": 0})[0], False, 0
    solution = single.world.solver.solve(single.get_state())
    for action in [*solution, *np.random.default_rng(1).integers(4, size=250).tolist()]:
        state, step = driver.step(state, np.array([action]))
        if not done:
            expected_observation, reward, terminated, truncated, _ = single.step(action)
            assert np.array_equal(driver.env.observe(step.reached)[0], expected_observation)
        elif mode == "disabled":
            reward = 0
        else:
            expected_observation, reward, terminated, truncated = (
                single.reset(options={"index": 0})[0],
                0,
                False,
                False,
            )
        ends += (done := terminated or truncated)
        if done and mode == "same_step":
            expected_observation, done = single.reset(options={"index": 0})[0], False
        assert np.array_equal(step.observation[0], expected_observation)
        assert [array.item() for array in step[1:4]] == [np.float32(reward), terminated, truncated]
    assert ends > 2


def test_task_sampling_is_uniform_and_invalid_actions_are_no_ops(make_driver):
    driver = make_driver("doorkey-8x8", "validation", tasks=5, autoreset_mode="same_step")
    start, _ = driver.reset(2000, seed=3)
    state = start
    for step in range(64):
        assert np.array_equal(state.node, start.node)
        state, _ = driver.step(state, np.full(2000, [-1, 5, 99][step % 3]))
    pairs = np.bincount(5 * np.asarray(start.task) + np.asarray(state.task), minlength=25)
    assert pairs.min() > 45 and pairs.max() < 115  # 80 each
    assert np.array_equal(driver.reset(2000, seed=3)[0].task, start.task)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("mode", ["next_step", "same_step", "disabled"])
@pytest.mark.parametrize("name", ["lava-crossing", "robocourier"])
def test_torch_kernel_matches_the_traced_step(name, mode):
    import torch
    from torch.utils._pytree import tree_leaves

    env = fairgrid.make_torch(name, "validation", tasks=7, autoreset_mode=mode)
    traced = torch.compile(lambda *inputs: env.step(*inputs), fullgraph=True, backend="eager")
    state, ends = env.reset(9000, seed=1)[0], 0  # enough for two threads
    for actions in torch.randint(-1, 5, (60, 9000), generator=torch.Generator().manual_seed(0)):
        expected, (state, step) = traced(state, actions), env.step(state, actions)
        for actual, reference in zip(tree_leaves((state, step)), tree_leaves(expected), strict=True):
            assert actual.dtype == reference.dtype and torch.equal(actual, reference)
        ends += int(step.terminated.sum())
    assert ends > 10
    for field in ("task", "node", "step_count"):
        with pytest.raises(InputError, match="state must come from this env"):
            env.step(state._replace(**{field: state.task + 2**30}), actions)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("mode", ["next_step", "same_step", "disabled"])
@pytest.mark.parametrize(
    ("suite", "observation"),
    [("robocourier", "vector"), ({"doorkey-8x8": 3, "doorkey-8x8-varied": 1}, "rgb")],
    ids=["step_rewards", "mixture"],
)
def test_torch_step_neither_reads_nor_uploads_host_data(suite, observation, mode):
    """A meta tensor has no values, so any operator that would synchronize with the host raises."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    devices = set()

    class DeviceRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            tensors = filter(torch.is_tensor, tree_leaves((args, kwargs, result)))
            devices.update(tensor.device.type for tensor in tensors)
            return result

    env = fairgrid.make_torch(suite, "validation", observation, device="meta", tasks=2, autoreset_mode=mode)
    state, actions = env.reset(8, seed=0)[0], torch.empty(8, dtype=torch.int64, device="meta")
    with DeviceRecorder():
        env.step_in_place(state, actions)
    assert devices == {"meta"}


@pytest.mark.needs("torch")
@pytest.mark.parametrize("index", [1, [0, 1, 1]])
def test_step_in_place_matches_step_and_keeps_its_buffers(index):
    import torch

    env, index = fairgrid.make_torch("lava-crossing", "validation", tasks=4), torch.tensor(index).int()
    state, buffers = env.reset(3, 0, index)[0], env.reset(3, 0, index)[0]
    original_index, addresses = index.clone(), [field.data_ptr() for field in buffers]
    expected_steps, actual_steps = [], []
    for actions in torch.randint(-1, 4, (200, 3), generator=torch.Generator().manual_seed(0)):
        state, step = env.step(state, actions)
        expected_steps.append(step)
        actual_steps.append(env.step_in_place(buffers, actions))
    torch.testing.assert_close((buffers, actual_steps), (state, expected_steps), rtol=0, atol=0)
    assert [field.data_ptr() for field in buffers] == addresses and torch.equal(index, original_index)
    assert len({step.reached.task[0].item() for step in actual_steps}) > 1


def test_egocentric_image_matches_the_single_env(make_driver):
    suite = fairgrid.load_suite("doorkey-8x8-varied")
    driver = make_driver(suite, "validation", "egocentric", tasks=2)
    single = fairgrid.make(suite, "validation", "egocentric", tile_size=8)
    state, expected_observation = driver.reset(1, index=[1])
    assert np.array_equal(expected_observation[0], single.reset(options={"index": 1})[0])
    for action in single.world.solver.solve(single.get_state()):
        state, step = driver.step(state, np.array([action]))
        assert np.array_equal(step.observation[0], single.step(action)[0])
    assert step.success.all()


@pytest.mark.needs("torch")
@pytest.mark.parametrize("world", ["MiniGrid-Empty-Random-6x6-v0", KeyBonus], ids=["engine", "hosted"])
def test_images_are_correct_when_the_budget_truncates_the_graph(world, tmp_path):
    suite = fairgrid.build_suite(
        tmp_path / "suite", world, seeds=range(12), max_steps=4, validation=0, workers=1
    )
    driver, single = (
        TorchDriver(suite, "train", "rgb", tasks=1),
        fairgrid.make(suite, "train", "rgb", tile_size=8),
    )
    for actions in itertools.product(range(3), repeat=4):
        state, done = driver.reset(1)[0], False
        single.reset(options={"index": 0})
        for action in actions:
            if not done:
                (state, step), (expected_observation, _, *ends, _) = (
                    driver.step(state, [action]),
                    single.step(action),
                )
                assert np.array_equal(step.observation[0], expected_observation)
                done = any(ends)
        assert done


def test_untabulable_inputs_are_rejected(make_driver, monkeypatch):
    with pytest.raises(UnsupportedError, match="cannot be enumerated"):
        make_driver("memory-maze-9x9", "validation", tasks=1)
    with pytest.raises(InputError, match="must name an array observation, got 'text'"):
        make_driver("doorkey-8x8", "validation", "text", tasks=1)
    monkeypatch.setattr("fairgrid.play.accelerators.tables.MAX_STATES", 500)
    with pytest.raises(LimitError, match="tasks=N"):
        make_driver("doorkey-8x8", "validation")
