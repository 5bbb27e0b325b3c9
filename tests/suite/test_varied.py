import numpy as np
import pytest

import fairgrid
from fairgrid.errors import InputError
from fairgrid.worlds.registry import make_source

WALL, DOOR, KEY, GOAL = 2, 4, 5, 8


@pytest.fixture(scope="module")
def varied():
    return fairgrid.load_suite("doorkey-8x8-varied")


def test_actions_and_frame_shape_match_the_published_split(varied, doorkey):
    varied_state, doorkey_state = (suite["validation"][0].initial_state for suite in (varied, doorkey))
    assert varied.world.actions == doorkey.world.actions
    assert varied.world.draw(varied_state).shape == doorkey.world.draw(doorkey_state).shape
    assert all(varied_state[key] == doorkey_state[key] for key in ("schema", "mission", "max_steps"))


def test_validation_varies_the_wall_the_goal_and_the_colour(varied):
    sides, goals, colours, extra_walls = set(), set(), set(), set()
    for state in varied["validation"].states:
        grid = np.array(state["grid"])
        (door,), (key,), (goal,) = (np.argwhere(grid[..., 0] == kind) for kind in (DOOR, KEY, GOAL))
        axis = 0 if grid[door[0], door[1] - 1, 0] == WALL else 1
        assert (state["agent_pos"][axis] - door[axis]) * (goal[axis] - door[axis]) < 0
        assert grid[*key, 1] == grid[*door, 1]
        sides.add((axis, goal[axis] > door[axis]))
        goals.add(tuple(goal))
        colours.add(grid[*key, 1])
        extra_walls.add((grid[1:-1, 1:-1, 0] == WALL).sum() - 5)
    assert (len(sides), len(colours), extra_walls) == (4, 6, {1, 2, 3, 4}) and len(goals) > 30


def test_generator_still_gives_the_shipped_tasks(varied):
    source = make_source("DoorKey-8x8-Varied", {}, None)
    assert source.world.config == varied.world.config
    assert all(source.generate(task.metadata["seed"]) == task.initial_state for task in varied["validation"])


def test_smallest_board_can_always_be_won_and_a_smaller_is_rejected():
    source = make_source("doorkey-8x8-varied", {"size": 6}, None)
    assert all(source.world.solver.solve(source.generate(seed)) for seed in range(300))
    with pytest.raises(InputError, match="size must be"):
        make_source("doorkey-8x8-varied", {"size": 5}, None)
