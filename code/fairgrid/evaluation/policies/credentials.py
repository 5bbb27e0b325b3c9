"""Detecting credentials and redacting them from text that is logged or printed."""

import base64
import html
import os
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

MASK = "***"
MIN_KEY_LENGTH = 16  # a value of this length is a generated key, not a placeholder such as "EMPTY"

_FRAGMENT_LENGTH = 12  # the shortest substring of a longer secret that is redacted
_MAX_ENCODING_DEPTH = 4  # gateways nest an upstream error body in their own
_BACKSLASH_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|([^\w\s]))")
_CREDENTIAL_NAME = re.compile(
    r"(?:^|[\W_])(?:(?:api|access|secret|private|subscription|account)[\W_]?key(?:[\W_]?id)?"
    r"|(?:api|access|auth|bearer|session|refresh|hf|ad)[\W_]?token"
    r"|auth|authorization|authentication|secret|password|credentials?|cookies?|headers|connection_string)$"
    r"|^(?:key|token|extra_query|default_query)$",
    re.IGNORECASE,
)
_CREDENTIAL_VALUE = re.compile(r"^Bearer \S+$|://[^/\s:]*:[^/\s]+@|\bsk-[\w-]{16}")
_CREDENTIAL_VARIABLE = re.compile(r"(?:KEY|TOKEN|SECRET|PASSWORD)$")


class Redactor:
    """Replaces secrets, and substrings of 12 or more of their characters, with `MASK`.

    It matches plain text, base64 and hexadecimal, under nested backslash, percent and HTML escapes.
    """

    def __init__(self, secrets: Iterable[str]) -> None:
        self._fragments: dict[int, set[str]] = {}  # by length
        for secret in filter(None, secrets):
            for form in (secret, _unescape_text(secret), *_encode_secret(secret)):
                length = min(len(form), _FRAGMENT_LENGTH)
                fragments = (form[start : start + length] for start in range(len(form) - length + 1))
                self._fragments.setdefault(length, set()).update(fragments)
        self._fragments.pop(0, None)

    def redact_text(self, text: str) -> str:
        """Return `text` without secrets. It is unchanged if it holds none, and may be unescaped otherwise."""
        if not self._fragments:
            return text
        unescaped = _unescape_text(text)
        if (masked := self._mask_fragments(unescaped)) != unescaped or unescaped == text:
            return masked
        return self._mask_fragments(text)  # unescaping can merge a secret with the text before it

    def _mask_fragments(self, text: str) -> str:
        spans = sorted(
            (start, start + length)
            for length, fragments in self._fragments.items()
            for start in range(len(text) - length + 1)
            if text[start : start + length] in fragments
        )
        parts, position = list[str](), 0
        for start, end in spans:
            if start > position or not parts:
                parts += text[position:start], MASK
            position = max(position, end)
        return "".join(parts) + text[position:]


def _unescape_text(text: str) -> str:
    def decode_escape(match: re.Match[str]) -> str:
        return match[3] or chr(int(match[1] or match[2], 16)).encode(errors="replace").decode()

    for _ in range(_MAX_ENCODING_DEPTH):
        # `html.unescape` raises ValueError for a numeric reference of over 4,300 digits.
        decoded = re.sub(r"&#?\w{1,10};", lambda match: html.unescape(match[0]), unquote(text))
        if (decoded := _BACKSLASH_ESCAPE.sub(decode_escape, decoded)) == text:
            break
        text = decoded
    return text


def _encode_secret(secret: str) -> list[str]:
    """Return `secret` in hexadecimal, and in base64 at each of the three byte alignments."""
    data = secret.encode(errors="replace")
    forms = [data.hex(), data.hex().upper()]
    for offset in range(3):
        aligned = data[offset : offset + (len(data) - offset) // 3 * 3]
        forms += base64.b64encode(aligned).decode(), base64.urlsafe_b64encode(aligned).decode()
    return [form for form in forms if len(form) >= _FRAGMENT_LENGTH]


def get_environment_keys() -> list[str]:
    """Return the values of environment variables that are named and sized like API keys."""
    values = (value.strip() for name, value in os.environ.items() if _CREDENTIAL_VARIABLE.search(name))
    return [value for value in values if len(value) >= MIN_KEY_LENGTH and re.fullmatch("[!-~]+", value)]


def mask_credentials(value: Any) -> Any:
    """Return a copy of the JSON `value` with `MASK` for each credential, recognized by name or by format."""
    if isinstance(value, dict):
        return {
            name: MASK if item and _CREDENTIAL_NAME.search(name) else mask_credentials(item)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return list(map(mask_credentials, value))
    return MASK if isinstance(value, str) and _CREDENTIAL_VALUE.search(value) else value
