"""Oracle labels for each turn of an episode with optional action noise."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fairgrid.oracle.guides import Guide
from fairgrid.oracle.oracle import Oracle
from fairgrid.play.dialogue.dialogue import Dialogue
from fairgrid.play.dialogue.prompt import Prompt
from fairgrid.worlds.base import State
from fairgrid.worlds.solver import require_solver


class DemonstrationTurn(NamedTuple):
    """One turn of a demonstration."""

    state: State  # shares objects with other states, so it is read-only
    prompt: Prompt
    steps: int  # taken before this turn
    target_actions: list[str]  # a prefix of a shortest solution from `state`
    played_actions: list[str]  # `target_actions`, or one random action


def iter_demonstration_turns(
    dialogue: Dialogue, oracle: Oracle, noise: float, rng: np.random.Generator, guide: Guide | None = None
) -> Iterator[DemonstrationTurn]:
    """Play `dialogue` while success is reachable.

    Args:
        dialogue: A dialogue that has been reset.
        oracle: The oracle of its task's suite.
        noise: The probability, on each turn, of playing a random action.
        rng: The source of the noise.
        guide: An optional guide in the dialogue's state. It is stepped with the dialogue, and saves a search
            after each random action. The turns do not depend on it.

    Yields:
        Each turn before it is played, so `dialogue` and `guide` are still in its state.
    """
    actions, solver = oracle.actions, require_solver(oracle.world)

    def find_plan() -> list[str] | None:
        # Only breadth-first search is known to break ties between shortest wins as a guide does.
        if guide and solver.has_only_win_reward and solver.always_exact:
            return [actions[action] for action in guide.find_solution() or ()]
        return oracle.solution(dialogue.get_shared_state())

    plan, format_reply = find_plan(), dialogue.prompter.format_reply
    while plan and not dialogue.done:
        state = dialogue.get_shared_state()
        if len(plan) > state["max_steps"] - state["step_count"]:
            return
        target_actions = plan[: dialogue.prompting.actions_per_reply]
        played_actions = [actions[rng.integers(len(actions))]] if rng.random() < noise else target_actions
        yield DemonstrationTurn(state, dialogue.prompt(), dialogue.steps, target_actions, played_actions)
        dialogue.step(format_reply(*played_actions))
        if guide:
            for name in played_actions:
                guide.step(name)
        if played_actions == plan[: len(played_actions)]:
            plan = plan[len(played_actions) :]
        elif not dialogue.done:
            plan = find_plan()
