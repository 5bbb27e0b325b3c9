from hypothesis import strategies as st

from robocourier import make_env


def make_env_with_layout(robot, pickup, dropoff, charger, **arguments):
    """Return an env that is reset to this layout."""
    env = make_env(**arguments)
    env.reset(seed=0)
    cells = {"robot": robot, "pickup": pickup, "dropoff": dropoff, "charger": charger}
    env.reset(options={"state": env.get_state() | {name: list(cell) for name, cell in cells.items()}})
    return env


def iter_symmetries(cells, last):
    for _ in range(4):
        cells = [(last - y, x) for x, y in cells]
        yield tuple(cells)
        yield tuple((y, x) for x, y in cells)


small_arguments = st.fixed_dictionaries(
    {
        "grid_size": st.integers(2, 7),
        "battery_max": st.integers(1, 14),
        "step_cost": st.floats(0, 2),
        "delivery_reward": st.floats(0, 20),
        "battery_fail_penalty": st.floats(0, 20),
        "use_stay": st.booleans(),
        "max_steps": st.integers(1, 40),
    }
)
seeds = st.integers(0, 2**32)
