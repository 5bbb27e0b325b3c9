"""Expert play, for animations and few-shot examples."""

from collections.abc import Iterable, Iterator

from fairgrid.worlds.base import Simulator


def iter_expert_steps(simulator: Simulator, max_planner_steps: int) -> Iterator[int]:
    """Step a single-slot simulator along the solver's best win, or by the planner if there is no solver.

    Yields:
        Each action, after it has been applied.
    """
    world = simulator.world
    if world.solver:
        win = world.solver.best_win(simulator.get_state(0))
        actions: Iterable[int] = win.actions if win else ()
    else:
        actions = (world.plan(simulator.get_state(0)) for _ in range(max_planner_steps))
    for action in actions:
        outcome = simulator.step_one(action)[2]
        yield action
        if outcome:
            return
