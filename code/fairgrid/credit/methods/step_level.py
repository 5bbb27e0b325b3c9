"""Methods that compare a step's return with those of similar steps in its group."""

import re
from collections import Counter

import numpy as np
from scipy import special

from fairgrid.credit.methods.episode_level import dr_grpo, grpo
from fairgrid.credit.methods.normalization import center, compute_step_returns, normalize, subtract_penalties
from fairgrid.credit.rollouts import Rollouts, factorize
from fairgrid.errors import InputError
from fairgrid.oracle.kernels import ROUNDING_TOLERANCE
from fairgrid.validation import validate_float

_TOKEN_PATTERN = re.compile(r"\b\w\w+\b")  # the default of scikit-learn's TfidfVectorizer
_MAX_TFIDF_FEATURES = 1024
_SIMILARITY_CHUNK_SIZE = 1024  # rows of the similarity matrix in memory at once
_PROXMO_BETA = 0.05 / float(special.expit(1) - 0.5)  # limits an episode's weight to 1 ± 0.05


def gigpo(
    rollouts: Rollouts,
    gamma: float = 0.95,
    weight: float = 1.0,
    std: bool = False,
    time: bool = False,
    over_steps: bool = False,
    epsilon: float = 0.0,
) -> np.ndarray:
    """Add a step term to the episode's return minus the group's mean (GiGPO, Feng et al. 2025).

    The step term is the return-to-go minus its mean over the group's steps from the same (anchor) state.

    Args:
        rollouts: The batch, with `states`.
        gamma: The discount factor of the return-to-go.
        weight: The weight of the step term.
        std: Whether to divide each term by its sample standard deviation.
        time: Whether states match only at the same step count.
        over_steps: Whether the statistics of the return count each episode once per step, as in verl-agent.
        epsilon: Added to each standard deviation before dividing by it.

    Returns:
        One advantage estimate per step.
    """
    groups, states = rollouts.each_step(rollouts.groups), rollouts.require("states", "gigpo")
    anchors = factorize(groups, states, rollouts.times) if time else factorize(groups, states)
    step_term = normalize(compute_step_returns(rollouts, gamma), anchors, std, epsilon)
    return grpo(rollouts, std, over_steps, epsilon) + weight * step_term


def hgpo(
    rollouts: Rollouts,
    history: int = 2,
    gamma: float = 0.95,
    alpha: float = 1.0,
    std: bool = True,
    epsilon: float = 0.0,
) -> np.ndarray:
    """Compare returns-to-go in a hierarchy of groups (HGPO, as in verl-agent's recipe).

    For k = 1 ... `history` + 1, a step's return-to-go is normalised among the group's steps that share its
    last k states. Its credit is the weighted mean of the nonzero results.

    Args:
        rollouts: The batch, with `states`.
        history: The maximum number of earlier states that must match.
        gamma: The discount factor of the return-to-go.
        alpha: Level k has the weight (k + 1) ** `alpha`.
        std: Whether to divide each result by the population standard deviation.
        epsilon: Added to each standard deviation before dividing by it.

    Returns:
        One advantage estimate per step.
    """
    states, returns = rollouts.require("states", "hgpo"), compute_step_returns(rollouts, gamma)
    totals, weight_sums = np.zeros((2, len(returns)))
    steps, subgroups = np.arange(len(returns)), rollouts.each_step(rollouts.groups)
    for lag in range(history + 1):
        has_history = rollouts.times[steps] >= lag
        steps = steps[has_history]
        subgroups = factorize(subgroups[has_history], states[steps - lag])
        advantages, weight = normalize(returns[steps], subgroups, std, epsilon, ddof=0), (lag + 2) ** alpha
        totals[steps] += weight * advantages
        weight_sums[steps] += weight * (advantages != 0)
    return np.divide(totals, weight_sums, out=totals, where=weight_sums > 0)


def beacon(
    rollouts: Rollouts,
    gamma: float = 0.95,
    weight: float = 1.0,
    milestone_reward: float = 1.0,
    over_steps: bool = True,
) -> np.ndarray:
    """Add a milestone term to the episode's return minus the group's mean (BEACON, arXiv 2605.06078).

    Milestones divide an episode into segments. A step's segment return is `milestone_reward`, discounted
    from the milestone that ends its segment, or 0 in an unfinished segment. The milestone term is that
    minus its mean over the group's steps with the same segment index.

    Args:
        rollouts: The batch, with `milestones`.
        gamma: The discount factor of the segment return.
        weight: The weight of the milestone term.
        milestone_reward: Equal to the reward for a success, as in the source, where both are 10.
        over_steps: Whether the statistics of the return count each episode once per step, as in verl-agent.

    Returns:
        One advantage estimate per step.
    """
    milestones = rollouts.require("milestones", "beacon").astype(bool)
    earlier_count = np.concatenate([[0], milestones.cumsum()])
    segment_indexes = earlier_count[:-1] - rollouts.each_step(earlier_count[rollouts.offsets[:-1]])
    segment_ends, steps = np.flatnonzero(milestones | rollouts.is_last_step), np.arange(len(milestones))
    ends = segment_ends[segment_ends.searchsorted(steps)]
    returns = subtract_penalties(rollouts, milestone_reward * milestones[ends] * gamma ** (ends - steps))
    segments = factorize(rollouts.each_step(rollouts.groups), segment_indexes)
    return dr_grpo(rollouts, over_steps) + weight * center(returns, segments)


def _compute_tfidf(texts: list[str], counts: np.ndarray) -> np.ndarray:
    """Return unit TF-IDF vectors with smoothed IDF, for a corpus with `counts[i]` copies of `texts[i]`."""
    documents = [Counter(_TOKEN_PATTERN.findall(text.lower())) for text in texts]
    totals: Counter[str] = Counter()
    for document, count in zip(documents, counts.tolist(), strict=True):
        totals.update({token: frequency * count for token, frequency in document.items()})
    vocabulary = sorted(totals, key=lambda token: (-totals[token], token))[:_MAX_TFIDF_FEATURES]
    frequencies = np.array([[document[token] for token in vocabulary] for document in documents], float)
    vectors = frequencies * (np.log((1 + counts.sum()) / (1 + counts @ (frequencies > 0))) + 1)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-100)


def _subtract_soft_baselines(rollouts: Rollouts, returns: np.ndarray, temperature: float) -> np.ndarray:
    """Subtract from `returns` their mean over the group, weighted by a softmax of text similarity."""
    describe_state = rollouts.require("describe_state", "proxmo")
    states, rows, counts = np.unique(
        rollouts.require("states", "proxmo"), return_inverse=True, return_counts=True
    )
    if not len(states):
        return returns
    vectors = _compute_tfidf(list(map(describe_state, states.tolist())), counts)
    groups = rollouts.each_step(rollouts.groups)
    order, deviations = groups.argsort(kind="stable"), center(returns, groups)
    for steps in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        # Steps from one state have one vector, so the softmax is over distinct states, with their counts.
        group_rows, inverse, visits = np.unique(rows[steps], return_inverse=True, return_counts=True)
        group_vectors, sums, baselines = vectors[group_rows], np.bincount(inverse, deviations[steps]), []
        for start in range(0, len(group_rows), _SIMILARITY_CHUNK_SIZE):
            similarities = group_vectors[start : start + _SIMILARITY_CHUNK_SIZE] @ group_vectors.T
            weights = special.softmax(similarities / temperature, axis=1)
            baselines.append(weights @ sums / (weights @ visits))
        deviations[steps] -= np.concatenate(baselines)[inverse]
    deviations[abs(deviations) <= ROUNDING_TOLERANCE * abs(returns)] = 0
    return deviations


def proxmo(
    rollouts: Rollouts,
    gamma: float = 0.95,
    weight: float = 1.0,
    temperature: float = 0.1,
    alpha: float = 4.0,
    beta: float = _PROXMO_BETA,
    over_steps: bool = True,
) -> np.ndarray:
    """Add a similarity-weighted step term to an episode term scaled by the success rate (ProxMO).

    The step term is the return-to-go minus its weighted mean over all the group's steps. The weights are a
    softmax of the cosine similarities between TF-IDF vectors of the states' texts. The episode term is the
    return minus the group's mean, scaled up for a rare success and down for a rare failure.

    Args:
        rollouts: The batch, with `states`, `describe_state` and `successes`.
        gamma: The discount factor of the return-to-go.
        weight: The weight of the step term.
        temperature: The temperature of the softmax; greater than 0.
        alpha: The exponent of the group's success or failure rate in the episode's scale.
        beta: The strength of that scaling; 0 disables it.
        over_steps: Whether the statistics of the return count each episode once per step, as in verl-agent.

    Returns:
        One advantage estimate per step.

    Raises:
        InputError: `temperature` is not positive, or a required attribute is None.
    """
    if validate_float("temperature", temperature) <= 0:
        raise InputError(f"temperature must be > 0, got {temperature!r}")
    successes, groups = rollouts.require("successes", "proxmo"), rollouts.groups
    success_rates = np.bincount(groups, successes)[groups] / np.bincount(groups)[groups]
    logits = np.where(successes, (1 - success_rates) ** alpha, -(success_rates**alpha))
    scales = rollouts.each_step(1 + beta * (special.expit(logits) - 0.5))
    step_term = _subtract_soft_baselines(rollouts, compute_step_returns(rollouts, gamma), temperature)
    return scales * dr_grpo(rollouts, over_steps) + weight * step_term
