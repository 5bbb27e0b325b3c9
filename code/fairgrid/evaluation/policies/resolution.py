"""Resolving a user's `policy` argument to a `Policy`."""

from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace

from fairgrid.evaluation.policies.base import Policy
from fairgrid.evaluation.policies.batched import Batched, FunctionPolicy, PolicyFunction
from fairgrid.evaluation.policies.builtin import EpsilonPolicy, OraclePolicy
from fairgrid.evaluation.policies.endpoint import Endpoint, EndpointPolicy
from fairgrid.oracle.policy_names import parse_policy_name
from fairgrid.suite.store import Suite

PolicyLike = str | PolicyFunction | Batched | Endpoint | Policy


def configure_endpoint(policy: PolicyLike, choose: bool, greedy: bool = False) -> PolicyLike:
    """Set `choose` on an `Endpoint`, or with `greedy` default its temperature to 0. Others are unchanged."""
    if not isinstance(policy, Endpoint):
        return policy
    if choose or policy.choose:
        return replace(policy, choose=True)
    return replace(policy, sampling={"temperature": 0, **policy.sampling}) if greedy else policy


def open_policy(policy: PolicyLike, suite: Suite, seed: int) -> AbstractContextManager[Policy]:
    """Return `policy` as a `Policy` in a context manager, which closes it unless the caller created it."""
    if isinstance(policy, Policy):
        return nullcontext(policy)
    if isinstance(policy, Endpoint):
        return closing(EndpointPolicy(policy))
    if isinstance(policy, str):
        kind, epsilon, name = parse_policy_name(policy)
        if kind == "optimal":
            return closing(OraclePolicy(suite, name))
        if kind == "epsilon":
            return closing(EpsilonPolicy(suite, name, epsilon, seed))
    return closing(FunctionPolicy(policy))
