"""The JAX and PyTorch envs on a GPU against the CPU, bit for bit."""

import numpy as np
import pytest

import fairgrid

pytestmark = pytest.mark.needs("torch")
ENV_COUNT, STEP_COUNT = 1000, 140
CASES = {
    "view": {"suite": "doorkey-8x8", "tasks": 50},
    "step_rewards": {"suite": "robocourier", "observation": "vector", "tasks": 5},
    "images": {
        "suite": "lava-crossing",
        "observation": "rgb",
        "tile_size": 2,
        "tasks": 5,
        "autoreset_mode": "disabled",
    },
    "mixture": {"suite": {"doorkey-8x8": 3, "doorkey-8x8-varied": 1}, "autoreset_mode": "same_step"},
}


def sample_actions(env):
    """Include the invalid actions -1 and `len(env.action_names)`."""
    return np.random.default_rng(0).integers(-1, len(env.action_names) + 1, (STEP_COUNT, ENV_COUNT))


@pytest.mark.needs("jax")
@pytest.mark.parametrize("case", CASES)
def test_jax_env_matches_the_cpu(device, case):
    import jax

    if device != "cpu" and jax.default_backend() == "cpu":
        pytest.skip("needs JAX's CUDA plugin")

    @jax.jit
    def roll_out(env, keys, actions):
        state, observation = jax.vmap(env.reset)(keys)
        return observation, jax.lax.scan(jax.vmap(env.step), state, actions)

    env = fairgrid.make_jax(split="validation", **CASES[case])
    inputs = env, jax.random.split(jax.random.key(0), ENV_COUNT), sample_actions(env)
    expected, actual = (roll_out(*jax.device_put(inputs, jax.devices(name)[0])) for name in ("cpu", device))
    assert actual[0].devices() == {jax.devices(device)[0]}
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
    _, (_, steps) = actual
    assert (steps.terminated | steps.truncated).sum() >= ENV_COUNT


def capture_step(step_in_place, state, actions):
    """Return a function that replays one step from a CUDA graph. On the CPU it calls `step_in_place`."""
    import torch

    if not actions.is_cuda:
        return lambda: step_in_place(state, actions)
    step_in_place(type(state)(*(field.clone() for field in state)), actions)  # compiles
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step = step_in_place(state, actions)

    def replay_graph():
        graph.replay()
        return step

    return replay_graph


@pytest.mark.parametrize("execution", ["eager", "graph", "compiled_graph"])
@pytest.mark.parametrize("case", CASES)
def test_torch_env_matches_the_cpu(device, case, execution):
    import torch

    cpu_env, env = (
        fairgrid.make_torch(split="validation", device=name, **CASES[case]) for name in ("cpu", device)
    )
    expected_state, expected_observation = cpu_env.reset(ENV_COUNT, seed=0)
    state, observation = env.reset(ENV_COUNT, seed=0)
    assert observation.device.type == device and torch.equal(observation.cpu(), expected_observation)
    actions, end_count = torch.zeros(ENV_COUNT, dtype=torch.int64, device=device), 0
    step_in_place = env.step_in_place
    if execution == "compiled_graph":
        step_in_place = torch.compile(step_in_place, fullgraph=True, dynamic=False)
    replay_graph = execution != "eager" and capture_step(step_in_place, state, actions)
    for batch in torch.as_tensor(sample_actions(env)):
        expected_state, expected_step = cpu_env.step(expected_state, batch)
        actions.copy_(batch)
        step = replay_graph() if replay_graph else step_in_place(state, actions)
        torch.testing.assert_close(
            (state, step), (expected_state, expected_step), rtol=0, atol=0, check_device=False
        )
        end_count += (step.terminated | step.truncated).sum().item()
    assert end_count >= ENV_COUNT
