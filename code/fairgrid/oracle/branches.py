"""Monte Carlo rollouts of a known policy from the intermediate states of episodes."""

from collections.abc import Iterable

import numpy as np

from fairgrid.errors import LimitError
from fairgrid.oracle.graphs import GraphLookup
from fairgrid.oracle.kernels import step_rollouts
from fairgrid.oracle.labels import EpisodesByTask, Labeller
from fairgrid.oracle.mdp import TabularMdp
from fairgrid.oracle.policies import KnownPolicy, require_known
from fairgrid.validation import validate_int

MAX_BRANCHES = 2**26


def sample_branch_returns(
    by_task: EpisodesByTask,
    lookups: Iterable[GraphLookup],
    policy: KnownPolicy,
    branches: int,
    gamma: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, int]:
    """Return rollout returns [steps, branches] from before each step, and the simulated step count."""
    steps = len(by_task.episodes.actions)
    validate_int("branches", branches, start=1)
    if steps * branches > MAX_BRANCHES:
        raise LimitError(
            f"{branches:,} branches at {steps:,} steps pass the limit of {MAX_BRANCHES:,} in all"
        )
    labeller, returns, simulated_steps = Labeller(by_task, gamma, None), np.empty((steps, branches)), 0
    for lookup in lookups:
        labeller.add(lookup)
        step_indices, arrays = labeller.get_labelled_steps(lookup), labeller.arrays
        step_indices = step_indices[arrays.step_count[step_indices].argsort(kind="stable")]
        starts = arrays.node[step_indices].repeat(branches), arrays.step_count[step_indices].repeat(branches)
        flat_returns, count = _run_rollouts(lookup.mdp, policy, gamma, *starts, rng)
        returns[step_indices] = flat_returns.reshape(-1, branches)
        simulated_steps += count
    labeller.get_labels()  # raises if an episode has actions after its end
    return returns, simulated_steps


def _run_rollouts(
    mdp: TabularMdp,
    policy: KnownPolicy,
    gamma: float,
    nodes: np.ndarray,
    first_steps: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, int]:
    """Return the return from each of `nodes`, and the step count. `first_steps` must be sorted."""
    values, probabilities = mdp.get_values(gamma), mdp.get_probabilities(policy)
    returns, active, simulated_steps = np.zeros(len(nodes)), np.zeros(0, np.int64), 0
    start_offsets = first_steps.searchsorted(np.arange(mdp.horizon + 1))
    for step in range(mdp.horizon):
        active = np.concatenate([active, np.arange(*start_offsets[step : step + 2])])
        is_visited = np.zeros(mdp.nodes, bool)
        is_visited[nodes[active]] = True
        cdf = require_known(probabilities(is_visited.nonzero()[0], step), policy).cumsum(axis=1)
        draws, simulated_steps = rng.random(len(active)), simulated_steps + len(active)
        active_count = step_rollouts(
            values, step, active, cdf, is_visited.cumsum() - 1, draws, nodes, first_steps, returns
        )
        active = active[:active_count]
    return returns, simulated_steps
