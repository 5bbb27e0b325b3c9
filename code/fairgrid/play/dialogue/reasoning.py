"""Removal of reasoning blocks and channels from a model's reply."""

import re

# Each pattern captures the slash of a closing delimiter, and then the name that pairs it with its opener.
THINK_TAG = re.compile("<(/?)(think)>", re.IGNORECASE | re.ASCII)
REASONING_DELIMITERS = re.compile(
    r"(?:<(?=/?(?:think|thinking|reasoning)>)|\[(?=/?think\])|◁(?=/?think▷))(/?)(\w+.)",
    re.IGNORECASE | re.ASCII,
)

# The opening and closing delimiters of other model families.
_VENDOR_DELIMITERS = {
    "gemma": ("<|channel>", "<channel|>"),
    "cohere": ("<|START_THINKING|>", "<|END_THINKING|>"),
    "seed": ("<seed:think>", "</seed:think>"),
}
_CANONICAL_DELIMITERS = {
    delimiter: f"<{slash}think_{name}>"
    for name, delimiters in _VENDOR_DELIMITERS.items()
    for slash, delimiter in zip(("", "/"), delimiters, strict=True)
} | {"<|START_RESPONSE|>": "", "<|END_RESPONSE|>": ""}
_VENDOR_PATTERN = re.compile("|".join(map(re.escape, _CANONICAL_DELIMITERS)))
ALL_REASONING_DELIMITERS = re.compile(
    rf"(?:<(?=/?(?:think|thinking|thought|reasoning|think_(?:{'|'.join(_VENDOR_DELIMITERS)}))>)"
    r"|\[(?=/?think\])|◁(?=/?think▷))(/?)(\w+.)",
    re.IGNORECASE | re.ASCII,
)
_HARMONY_MESSAGE_END = re.compile(r"<\|(?:end|return|call|start)\|>")


def remove_reasoning(reply: str) -> str | None:
    """Return `reply` without thoughts or reasoning channels, or None if it ends inside one."""
    answer = _extract_final_channel(reply)
    if answer is None:
        return None
    answer = _VENDOR_PATTERN.sub(lambda match: _CANONICAL_DELIMITERS[match[0]], answer)
    return strip_reasoning(answer, ALL_REASONING_DELIMITERS)


def _extract_final_channel(reply: str) -> str | None:
    """Return the `final` channel of a reply in gpt-oss's Harmony format, and any other reply unchanged."""
    _, *messages = reply.split("<|channel|>")
    if not messages:
        # Decoding without special tokens leaves "analysis…assistantfinal…".
        return reply.rpartition("assistantfinal")[2]
    answers, is_finished = [], True
    for message in messages:
        header, _, body = message.partition("<|message|>")
        content, *terminated = _HARMONY_MESSAGE_END.split(body, maxsplit=1)
        if is_final := header.strip().startswith("final"):
            answers.append(content)
        is_finished = is_final or bool(terminated)
    return " ".join(answers) if is_finished else None


def strip_reasoning(reply: str, delimiters: re.Pattern[str]) -> str | None:
    """Return the text outside the blocks that `delimiters` enclose, or None if `reply` ends inside one."""
    first, *rest = delimiters.split(reply)
    answer_parts, open_block = [first], None
    for closes, name, text in zip(rest[::3], map(str.lower, rest[1::3]), rest[2::3], strict=True):
        if not closes:
            open_block = open_block or name
        elif open_block is None:  # many chat templates put the opening delimiter in the prompt
            answer_parts = [text]
        elif open_block == name:
            answer_parts.append(text)
            open_block = None
    return None if open_block else " ".join(answer_parts)
