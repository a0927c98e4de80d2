"""Keeps tokens and passwords out of messages, since logs are shared and pasted into bug reports."""

import re
from collections.abc import Iterator, Mapping

HIDDEN = "***"

# Plain "token" is a secret, but "eos_token" and "key" are options of vocabularies and datasets.
_ENDINGS = r"(?:auth|access|api|hf|hub|session)[_-]token|(?:api|access|account)[_-]?key|secret|password"
_NAME = rf"(?:token|authorization|[\w-]{{0,40}}(?:{_ENDINGS}))"
_ASSIGNED = re.compile(rf"""((?<![\w-]){_NAME}["']?\]?\s*[:=]\s*(["']))[^"'\n]+""", re.IGNORECASE)
_IN_QUERY = re.compile(rf"([?&](?:{_NAME}|sig|[\w-]{{0,40}}signature)=)[^&\s\"']+", re.IGNORECASE)
_IN_URL = re.compile(r"(://[^/\s:@]*:)[^/\s@]+(?=@)")
_OF_HUGGING_FACE = re.compile(r"\b(hf_)[A-Za-z0-9]{20,}")


def is_secret_name(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(_NAME, name, re.IGNORECASE))


def redact(text: str, options: object = None) -> str:
    """Return `text` without what looks like a secret, and without the secrets in the nested dicts of `options`."""
    for secret in _secrets_in(options):
        text = text.replace(secret, HIDDEN)
    for pattern in _ASSIGNED, _IN_QUERY, _IN_URL, _OF_HUGGING_FACE:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


def _secrets_in(options: object) -> Iterator[str]:
    for name, value in options.items() if isinstance(options, Mapping) else ():
        if is_secret_name(name) and isinstance(value, str) and value:
            yield value
        yield from _secrets_in(value)
