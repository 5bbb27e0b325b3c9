"""The answers.jsonl of a probe run, which has one line per reply."""

import math
from collections.abc import Sequence
from pathlib import Path

import msgspec

from fairgrid.errors import InputError
from fairgrid.evaluation.policies.base import Reply
from fairgrid.evaluation.probes.probe_set import Probe, ProbeCondition, ProbeKey
from fairgrid.evaluation.runs.log import ANSWERS_FILE, FORMAT, SETTINGS_FILE, read_records
from fairgrid.suite.tasks import compute_sha256
from fairgrid.worlds.base import encode_canonical_json


class ProbeRecord(msgspec.Struct):
    """A question and the policy's reply to it."""

    format: int
    question: str
    modality: str
    variant: str
    index: int
    task_id: str
    state: str  # a prefix of the SHA-256 of the state, or of the list of states if there are several
    wording: str
    choices: tuple[str, ...]
    answers: tuple[str, ...]  # the correct choices
    reply: Reply


def build_probe_record(probe: Probe, reply: Reply) -> ProbeRecord:
    """Return the log record of `reply` to `probe`."""
    case = probe.case
    digest = compute_sha256(encode_canonical_json(case.states if case.later_states else case.state))[:16]
    return ProbeRecord(
        FORMAT,
        *probe.condition,
        probe.index,
        case.task_id,
        digest,
        case.wording,
        case.choices,
        case.answers,
        reply,
    )


def read_probe_replies(directory: Path, probes: Sequence[Probe]) -> dict[ProbeKey, Reply]:
    """Return the logged replies. Each must be unique, and match one of `probes` exactly."""
    probes_by_key, replies = {probe.key: probe for probe in probes}, dict[ProbeKey, Reply]()
    for location, record in read_records(directory / ANSWERS_FILE, ProbeRecord):
        key = ProbeCondition(record.question, record.modality, record.variant), record.index
        if key not in probes_by_key or record != build_probe_record(probes_by_key[key], record.reply):
            raise InputError(f"{location}: the question is not one of those that {SETTINGS_FILE} describes")
        if key in replies:
            raise InputError(f"{location}: the question is answered twice")
        values, count = record.reply.probabilities, len(record.choices) + 1
        if values is not None and (
            len(values) != count or min(values) < 0 or not math.isclose(sum(values), 1)
        ):
            raise InputError(f"{location}: expected {count} probabilities that sum to 1, got {values!r:.80}")
        replies[key] = record.reply
    return replies
