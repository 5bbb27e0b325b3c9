"""Sampling an endpoint until its log-probabilities determine the distribution over names."""

import math
from collections.abc import Callable, Sequence

import msgspec

from fairgrid.evaluation.policies.base import (
    NoReplyError,
    Reply,
    apply_temperature,
    format_excerpt,
    sum_usage,
)
from fairgrid.evaluation.policies.completions import Sample
from fairgrid.evaluation.policies.logprobs import IncompleteLogprobsError, NameDistribution, TokenTree

# A prefix of probability `logprobs.RESOLUTION` is absent from this many samples with probability 2e-7.
MAX_SAMPLE_COUNT = 300


def choose_name(request_sample: Callable[[int], Sample], names: Sequence[str], temperature: float) -> Reply:
    """Sample until the probability of each name is known.

    Args:
        request_sample: Takes a sample index from 0, and returns a reply and the tokens of its answer.
        names: The valid answers.
        temperature: Applied to the probabilities of `names`. 0 selects the most probable.

    Returns:
        The first sampled reply, with the probability of each name and the token counts of all samples.

    Raises:
        NoReplyError: The log-probabilities do not determine the distribution.
    """
    tree, replies = TokenTree(names), list[Reply]()
    for sample_index in range(MAX_SAMPLE_COUNT):
        reply, tokens = request_sample(sample_index)
        replies.append(reply)
        # A reasoning parser that finds no closing tag returns a bare answer as reasoning.
        if reply.text.strip() or not reply.reasoning or tree.is_name(reply.reasoning):
            tree.add_sample(tokens)
        try:
            distribution = tree.compute_distribution()
        except IncompleteLogprobsError as error:
            raise NoReplyError(
                f"the server sent too few log-probabilities: {error} (raise top_logprobs, or drop --choose)"
            ) from None
        if _is_decided(distribution, temperature):
            break
    else:
        prefix, probability = max(distribution.unresolved.items(), key=lambda item: item[1])
        raise NoReplyError(
            f"the prefix {format_excerpt(prefix, 12)!r} has probability {probability:.2f} and does not "
            f"determine a name, but none of {MAX_SAMPLE_COUNT} samples continued it; expected the server to "
            "sample at temperature 1 (disable its top_k, min_p and response cache, or drop --choose)"
        )
    reply = msgspec.structs.replace(replies[0], request_count=len(replies), **sum_usage(replies))
    scores = [math.log(value) if value else -math.inf for value in distribution.probabilities]
    reply.probabilities = apply_temperature(scores, temperature)
    reply.cut_off = reply.cut_off and reply.probabilities[-1] == 1
    return reply


def _is_decided(distribution: NameDistribution, temperature: float) -> bool:
    """Return whether further samples cannot change the result."""
    if not distribution.unresolved:
        return True
    first, second, *_ = sorted([*distribution.probabilities, 0.0], reverse=True)
    return temperature == 0 and first > second + sum(distribution.unresolved.values())
