"""`run_probe`: asking a policy the questions of a probe."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from fairgrid.errors import InputError
from fairgrid.evaluation.policies.base import Item, Reply
from fairgrid.evaluation.policies.resolution import PolicyLike, configure_endpoint, open_policy
from fairgrid.evaluation.probes.log import build_probe_record, read_probe_replies
from fairgrid.evaluation.probes.probe_set import (
    DEFAULT_STATE_COUNT,
    PROBE_VERSION,
    TEXT_MODALITY,
    Names,
    Probe,
    ProbeSet,
)
from fairgrid.evaluation.probes.summary import summarize_probe
from fairgrid.evaluation.runs.log import ANSWERS_FILE
from fairgrid.evaluation.runs.session import OnStart, RunSession
from fairgrid.evaluation.runs.settings import build_settings
from fairgrid.evaluation.runs.tasks import load_suite_with_source
from fairgrid.play.dialogue.prompt import Prompt
from fairgrid.play.dialogue.prompting import PromptingLike, resolve_prompting
from fairgrid.suite.locate import SuiteLike
from fairgrid.suite.shipped import DEFAULT_SUITE
from fairgrid.validation import validate_int
from fairgrid.worlds.base import EnvLike, State


def run_probe(
    suite: SuiteLike = DEFAULT_SUITE,
    *,
    policy: PolicyLike,
    ask: Names = None,
    n: int = DEFAULT_STATE_COUNT,
    modalities: Names = None,
    variants: Names = None,
    prompting: PromptingLike = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    seed: int = 0,
    concurrency: int | None = None,
    labels: Mapping[str, str | float] | None = None,
    env: EnvLike | None = None,
    revision: str | None = None,
    on_start: OnStart | None = None,
) -> dict[str, Any]:
    """Ask a policy single-turn questions about validation states, and log its replies in a run directory.

    Args:
        suite: A shipped name, a directory, a Hub id or a loaded suite.
        policy: As for `run_eval`. The possible answers are in `prompt.actions`.
        ask: Any of "facing", "front", "where", "door", "effect" and "action", and the critic questions
            "optimal", "nearer" and "decisive", as a list or a comma-separated string. The default is all that
            the suite has, except the critic questions.
        n: The number of states per question. A smaller sample is a prefix of a larger one.
        modalities: "picture", "text" or (by default) both. A text-only `LocalModel` gets only "text".
        variants: Any of "plain", "recoloured" and "mirrored"; by default all that the world has.
        prompting: It may set `text_only`, `system_role`, `tag` and `choose`.
        out: The run directory; by default a new one under runs/. It must hold no results unless `resume`.
        resume: Continue the run in `out`, optionally with a larger `n`.
        seed: Seeds the built-in policies. It does not change the questions.
        concurrency: The number of requests in flight. A function is called from that many threads.
        labels: Stored with the run.
        env: The class that a hosted world may run, or its "FILE.py:Class".
        revision: The commit, branch or tag, when `suite` is a Hub id.
        on_start: Called with the run directory and the number of answers that it already holds.

    Returns:
        The summary. `folder` is the run directory. `rows` has one entry per question, modality and variant,
        with `n`, `accuracy` (`mean`, `low` and `high`), `constant` (the majority-class baseline: the accuracy
        of always giving `constant_answer`), `invalid_rate` and, for the best action, `value_lost` (the mean
        regret). A reply that gives probabilities scores its expected value.

    Raises:
        InputError: An argument is invalid, or `out` holds results that this run cannot continue.
        UnsupportedError: The world has no solver.
        IncompleteRunError: A server or the function failed. The affected questions are not scored.
    """
    seed, prompting = validate_int("seed", seed, 2**63), resolve_prompting(prompting)
    suite, source = load_suite_with_source(suite, revision, {}, env)
    with open_policy(configure_endpoint(policy, prompting.choose), suite, seed) as policy:
        if policy.scores_choices:
            prompting = prompting.replace(choose=True)
        is_text_model = not getattr(policy, "sees_pictures", True)
        if is_text_model and modalities is None:
            prompting = prompting.replace(text_only=True)
        probe_set = ProbeSet(suite, prompting, ask, n, modalities, variants)
        if is_text_model and probe_set.modalities != [TEXT_MODALITY]:
            raise InputError(
                f"{policy.model} is a text model, so modalities must be 'text', got {modalities!r}"
            )
        settings = build_settings(
            "probe",
            source,
            suite,
            probe_set.split,
            policy,
            probe_set.prompting,
            seed=seed,
            tasks=probe_set.state_count,
            labels=labels,
            prompt_version=PROBE_VERSION,
            system_prompt=probe_set.system_prompt,
            questions=probe_set.selection,
            first_prompt=probe_set.probes[0].build_prompt(),
        )
        with RunSession(out, settings, policy, resume, concurrency, on_start) as session:
            return _run_questions(session, probe_set)


def _run_questions(session: RunSession, probe_set: ProbeSet) -> dict[str, Any]:
    replies = read_probe_replies(session.directory, probe_set.probes)
    pending = [probe for probe in probe_set.probes if probe.key not in replies]
    compute_summary = functools.partial(summarize_probe, session.settings, probe_set, replies)
    session.announce_start(len(replies), (lambda: f"up to {len(pending):,}") if pending else None)
    with session.open_log(ANSWERS_FILE, len(probe_set.probes), len(replies), "question", compute_summary):
        for item in session.iter_finished(map(_ProbeItem, pending)):
            session.append_record(build_probe_record(item.probe, item.reply))
            replies[item.probe.key] = item.reply
    return session.require_complete(compute_summary())


class _ProbeItem(Item):
    reply: Reply

    def __init__(self, probe: Probe) -> None:
        self.probe, self.choices = probe, probe.case.choices

    @property
    def key(self) -> str:
        return ":".join([*self.probe.condition, str(self.probe.index)])

    @property
    def state(self) -> State:
        return self.probe.case.state

    def prompt(self) -> Prompt:
        return dataclasses.replace(self.probe.build_prompt(), episode=os.urandom(8).hex())

    def get_correct_choices(self) -> Sequence[str]:
        return self.probe.case.answers

    def apply_reply(self, reply: Reply) -> str | None:
        self.reply, self.done = reply, True
        return None if reply.probabilities else self.probe.parse_reply(reply)[1]
