"""The shipped BabyAI suites."""

from collections import Counter

import gymnasium
import pytest

import fairgrid
from fairgrid.suite.store import collect_validation_scenes
from fairgrid.suite.tasks import compute_scene_id, get_solution_length
from fairgrid.worlds.registry import make_source


@pytest.mark.parametrize(
    ("name", "env_id", "levels"), [("babyai", "BabyAI-v0", 16), ("babyai-balrog", "BabyAI-Balrog-v0", 5)]
)
def test_levels_are_balanced_and_reproducible(name, env_id, levels):
    suite, source = fairgrid.load_suite(name), make_source(name, {}, None)
    validation = list(suite["validation"])
    counts = Counter(task.metadata["level"] for task in validation)
    assert len(counts) == levels and all(
        abs(count - len(validation) / levels) <= 3 for count in counts.values()
    )
    assert sum(path.stat().st_size for path in suite.directory.iterdir()) < 10**7
    assert gymnasium.make(f"fairgrid/{env_id}").unwrapped.suite == suite
    assert source.world.config == suite.world.config
    for task in {task.metadata["level"]: task for task in validation if task.exact}.values():
        assert source.generate(task.metadata["seed"]) == task.initial_state
        assert len(suite.world.solver.solve(task.initial_state)) == get_solution_length(task.metadata)


def test_tasks_without_a_proof_are_retained_with_a_path_that_wins():
    suite = fairgrid.load_suite("babyai")
    solutions, env = suite.reference_solutions(), fairgrid.make(suite, "validation", "view")
    inexact = [task for task in suite["validation"] if not task.exact]
    assert inexact
    for task in inexact:
        assert task.metadata["lower_bound"] < task.metadata["best_length"] == len(solutions[task.task_id])
        env.reset(options={"task_id": task.task_id})
        assert [env.step(action)[4]["success"] for action in solutions[task.task_id]][-1]


def test_neither_trains_on_a_scene_that_the_other_validates_on():
    babyai, balrog = map(fairgrid.load_suite, ("babyai", "babyai-balrog"))
    for suite, other in [(babyai, balrog), (balrog, babyai)]:
        assert not collect_validation_scenes([suite]) & {
            compute_scene_id(other.world, state) for state in other["train"].states
        }
