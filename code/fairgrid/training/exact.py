"""Exact values and the exact policy gradient of the actor, where it is a function of the state."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fairgrid.errors import LimitError
from fairgrid.evaluation.policies.base import Reply
from fairgrid.evaluation.runs.tasks import select_task_ids
from fairgrid.oracle.gradient import compute_node_gradient
from fairgrid.oracle.graphs import GraphLookup
from fairgrid.oracle.mdp import TabularMdp
from fairgrid.oracle.policies import KnownPolicy, Probabilities
from fairgrid.play.dialogue.prompt import Prompt
from fairgrid.training.actor import Actor
from fairgrid.training.learner import Learner, Losses
from fairgrid.training.tasks import TaskSource

MAX_STATES_PER_TASK = 4096  # each state costs a forward pass


@dataclass(frozen=True, eq=False)
class ActorPolicy(KnownPolicy):
    """The actor's action probabilities in every state of a graph, for the oracle."""

    fixed = False
    actor: Actor
    source: TaskSource

    def build_prompts(self, mdp: TabularMdp, nodes: np.ndarray) -> list[Prompt]:
        """Return the prompt of each of `nodes`."""
        return [self.source.dialogue.prompter.build_prompt(mdp.get_state(node)) for node in nodes.tolist()]

    def bind(self, mdp: TabularMdp) -> Probabilities:
        _check_state_count(mdp)
        prompts = self.build_prompts(mdp, mdp.playable_nodes)
        replies = [completion.reply for completion in self.actor.complete(prompts, ())]
        table = np.zeros((mdp.nodes, len(mdp.world.actions) + 1))
        table[mdp.playable_nodes] = [reply.probabilities for reply in replies if isinstance(reply, Reply)]
        return lambda nodes, step: table.take(nodes, axis=0)

    def __str__(self) -> str:
        return "the model under training"


def _check_state_count(mdp: TabularMdp) -> None:
    if (state_count := len(mdp.playable_nodes)) > MAX_STATES_PER_TASK:
        raise LimitError(f"a task has {state_count:,} states, above the limit of {MAX_STATES_PER_TASK:,}")


def _build_graph(source: TaskSource, task_id: str) -> GraphLookup:
    return next(source.oracle.iter_task_graphs([source.suite.candidates.get_index(task_id)]))


def explain_missing_exact_values(source: TaskSource) -> str | None:
    """Return why the actor's exact values cannot be computed on `source`, or None if they can."""
    prompting, world = source.dialogue.prompting, source.suite.world
    if not (prompting.choose and prompting.stateless):
        return "the prompting must have both choose and stateless"
    if world.solver is None:
        return f"{source.suite.name} has no oracle"
    try:
        _check_state_count(_build_graph(source, source.task_ids[0]).mdp)
    except LimitError as error:
        return f"in {source.suite.name}, {error}"
    return None


def compute_exact_return(actor: Actor, source: TaskSource, task_count: int) -> float:
    """Return the actor's expected return on the first `task_count` tasks that an evaluation plays."""
    suite, policy = source.suite, ActorPolicy(actor, source)
    states = [
        suite.task(task_id).initial_state
        for task_id in select_task_ids(suite[suite.scored_split], task_count)
    ]
    return float(np.mean([source.oracle.value(state, policy=policy) for state in states]))


def compute_exact_gradient(
    actor: Actor, learner: Learner, tasks: Sequence[tuple[TaskSource, str]]
) -> torch.Tensor:
    """Return the gradient of the mean expected return of `tasks`, for the trainable parameters."""
    weights = defaultdict[Prompt, np.ndarray](lambda: np.zeros(len(tasks[0][0].suite.world.actions)))
    for source, task_id in tasks:
        lookup, policy = _build_graph(source, task_id), ActorPolicy(actor, source)
        node_weights = compute_node_gradient(lookup, np.array([1 / len(tasks)]), policy, 1.0, 1.0)[0][:, :-1]
        nodes = node_weights.any(axis=1).nonzero()[0]
        for prompt, row in zip(policy.build_prompts(lookup.mdp, nodes), node_weights[nodes], strict=True):
            weights[prompt] += row

    def compute_objective(prompts: Sequence[Prompt]) -> Losses:
        log_probs = torch.cat(actor.compute_log_probs(prompts, ()))
        return {
            "loss": (torch.from_numpy(np.array([weights[prompt] for prompt in prompts])) * log_probs).sum()
        }

    learner.compute_gradient(list(weights), compute_objective)
    return learner.flatten_gradient()
