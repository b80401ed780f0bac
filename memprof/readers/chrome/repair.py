"""Repairing the invalid JSON that PyTorch writes: it does not escape the text that it quotes."""

import json
import re

# A value ends at the first quote that a further key, or the end of an object, follows.
_CLOSES = r'\s*\}\s*(?:[\]}]|\Z|,\s*\{?\s*"\w+"\s*:)'
_EVENT_KEY = r'\s*,\s*"(?:ph|cat|pid|tid|ts|dur|args|id|s|bp)"\s*:'
_ARGUMENT_KEY = r'\s*,\s*"[A-Za-z][\w ]{0,40}"\s*:'
_TEXT = re.compile(
    rf'("name"\s*:\s*")(.{{0,65536}}?)(?="(?:{_EVENT_KEY}|{_CLOSES}))'
    rf'|("(?:Call stack|Module Hierarchy|Backend)"\s*:\s*")(.*?)(?="(?:{_ARGUMENT_KEY}|{_CLOSES}))',
    re.DOTALL,
)
_VALID = re.compile(r'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+')
_NOT_A_NUMBER = re.compile(r'(?<=":)\s*-?(?:nan|inf|NaN|Infinity)(?=\s*[,}])')
_ACCIDENTAL_ESCAPES = str.maketrans(
    {"\b": "\\b", "\f": "\\f", "\n": "\\n", "\r": "\\r", "\t": "\\t"}
)


def repair(raw: bytes) -> bytes:
    text = _TEXT.sub(_escaped, raw.decode(errors="replace"))
    return _NOT_A_NUMBER.sub("null", text).encode()


def restore_backslashes(path: str) -> str:
    """Restores a Windows path such as `runs\\train.py`, whose unescaped `\\t` decoded to a tab."""
    return path.translate(_ACCIDENTAL_ESCAPES)


def _escaped(match: re.Match[str]) -> str:
    key, value = match[1] or match[3], match[2] if match[1] else match[4]
    return match[0] if _VALID.fullmatch(value) else key + json.dumps(value)[1:-1]
