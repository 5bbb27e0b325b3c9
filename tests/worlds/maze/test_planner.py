import pytest

import fairgrid
from fairgrid.worlds.maze import rules, shortest_paths

pytestmark = pytest.mark.needs("memory_maze")


@pytest.mark.parametrize("size", rules.SIZES)
def test_planner_reaches_90_percent_of_the_published_oracle_rate(size):
    """Scores vary more between mazes than within an episode, so this plays the start of many tasks."""
    env, task_count, steps = fairgrid.make(rules.get_env_id(size), "validation", "target"), 16, 300
    total_score = total_steps = 0
    for index in range(task_count):
        env.reset(options={"index": index})
        rewarded_steps = [
            step for step in range(1, steps + 1) if env.step(env.world.plan(env.get_state()))[1]
        ]
        assert rewarded_steps[-1] > steps / 2, "the planner is stuck"
        total_score, total_steps = total_score + len(rewarded_steps), total_steps + rewarded_steps[-1]
    assert total_score / total_steps >= 0.9 * rules.SIZES[size].oracle_score / rules.SIZES[size].max_steps


def test_a_plan_depends_on_the_state_alone_and_not_on_later_targets(maze):
    env, states, actions = fairgrid.make(maze, "validation", "target"), [], []
    env.reset(options={"index": 0})
    for _ in range(60):
        states.append(env.get_state())
        actions.append(maze.world.plan(states[-1]))
        env.step(actions[-1])
    shortest_paths.compute_shortest_paths.cache_clear()
    assert [maze.world.plan(state | {"rng_seed": 0}) for state in reversed(states)] == actions[::-1]
