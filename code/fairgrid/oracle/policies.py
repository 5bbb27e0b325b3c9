"""Policies with known action probabilities, whose values can be computed exactly."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fairgrid.errors import InputError
from fairgrid.oracle.kernels import fill_epsilon_optimal
from fairgrid.oracle.mdp import TabularMdp
from fairgrid.oracle.policy_names import parse_policy_name
from fairgrid.oracle.probabilities import convert_to_floats, normalize_probabilities
from fairgrid.validation import validate_float
from fairgrid.worlds.base import State

Probabilities = Callable[[np.ndarray, int], np.ndarray]
PolicyFunction = Callable[[State], Mapping[Any, float] | Sequence[float]]


class UnknownStateError(InputError):
    """Stored probabilities lack a state that is needed."""


def get_callable_name(function: Callable[..., Any]) -> str:
    """Return the name of a function, or of a callable object's class."""
    return getattr(function, "__name__", type(function).__name__)


class KnownPolicy(ABC):
    """A policy whose action probabilities can be queried in any state."""

    # Whether the policy depends only on the graph, so that its values can be cached and shared by tasks.
    fixed: ClassVar[bool]

    @abstractmethod
    def bind(self, mdp: TabularMdp) -> Probabilities:
        """Return a function from non-terminal nodes and a step count to probabilities [nodes, actions]."""
        # An optional extra column is the probability of an invalid reply.


@dataclass(frozen=True)
class EpsilonOptimal(KnownPolicy):
    """The epsilon-greedy policy over undiscounted Q*, with ties broken uniformly."""

    fixed = True
    epsilon: float

    def __post_init__(self) -> None:
        validate_float("epsilon", self.epsilon, 0, 1)

    def bind(self, mdp: TabularMdp) -> Probabilities:
        actions = len(mdp.world.actions)
        if self.epsilon == 1:
            return lambda nodes, step: np.full((len(nodes), actions), 1 / actions)
        optimal = mdp.get_values(1.0)

        def get_probabilities(nodes: np.ndarray, step: int) -> np.ndarray:
            out = np.empty((len(nodes), actions))
            fill_epsilon_optimal(optimal, nodes, step, float(self.epsilon), out)
            return out

        return get_probabilities

    def __str__(self) -> str:
        return "uniform" if self.epsilon == 1 else f"epsilon:{self.epsilon:g}"


@dataclass(frozen=True, eq=False)
class StatePolicy(KnownPolicy):
    """A function of one state as a known policy.

    Args:
        function: Maps a state, which it must not modify, to probabilities: a list in the order of
            `Oracle.actions`, or a dict by action name, where missing names are 0 and None is an invalid
            reply.
        uses_time: Set to False if `function` ignores `step_count`. It is then called once per state instead
            of once per state and step.
    """

    fixed = False
    function: PolicyFunction
    uses_time: bool = True

    def bind(self, mdp: TabularMdp) -> Probabilities:
        actions, get_state = len(mdp.world.actions), functools.cache(mdp.get_state)

        @functools.cache
        def get_step_cache(step: int) -> tuple[np.ndarray, np.ndarray]:
            return np.zeros((mdp.nodes, actions + 1)), np.zeros(mdp.nodes, bool)

        def get_probabilities(nodes: np.ndarray, step: int) -> np.ndarray:
            table, is_evaluated = get_step_cache(step * self.uses_time)
            if new_nodes := np.unique(nodes[~is_evaluated[nodes]]).tolist():
                states = (get_state(node) | {"step_count": step} for node in new_nodes)
                rows = [self._call_function(state, mdp.world.actions) for state in states]
                table[new_nodes] = normalize_probabilities(rows, actions, str(self))
                is_evaluated[new_nodes] = True
            return table.take(nodes, axis=0)

        return get_probabilities

    def _call_function(self, state: State, actions: tuple[str, ...]) -> list[float]:
        try:
            output = self.function(state)
        except Exception as error:
            raise InputError(
                f"the policy {self} raised {type(error).__name__}: {error}. Here a policy takes a state "
                "and gives action probabilities; it is not the kind that `eval` takes"
            ) from error
        with suppress(TypeError, ValueError):
            if not isinstance(output, Mapping):
                if (row := convert_to_floats(output)).shape == (len(actions),):
                    return [*row.tolist(), 0.0]
            elif output.keys() <= {*actions, None}:
                return [float(output.get(name, 0.0)) for name in (*actions, None)]
        names = ", ".join(actions)
        raise InputError(f"the policy {self} must give probabilities of {names}, got {output!r:.80}")

    def __str__(self) -> str:
        return get_callable_name(self.function)


def require_known(values: np.ndarray, policy: KnownPolicy | None) -> np.ndarray:
    """Return `values`, or raise UnknownStateError if a NaN shows that `policy` lacks a state."""
    if policy and not policy.fixed and np.isnan(values).any():
        raise UnknownStateError(
            f"the policy {policy} has no probabilities for a state that can be reached from here. An --exact "
            "run has them for all that its policy can meet in its tasks; a sampled run, only for what it met"
        )
    return values


PolicyLike = KnownPolicy | PolicyFunction | str | None


def resolve_known_policy(policy: PolicyLike) -> KnownPolicy | None:
    """Convert a name or a function to a `KnownPolicy`. None stands for the optimal policy."""
    if policy is None or isinstance(policy, KnownPolicy):
        return policy
    if callable(policy):
        return StatePolicy(policy)
    parsed = parse_policy_name(str(policy))
    if parsed.kind == "callable":
        raise InputError(f"unknown policy {policy!r}; in Python, pass the function itself")
    return None if parsed.kind == "optimal" else EpsilonOptimal(parsed.epsilon)
