"""Translating regular expressions from RE2's syntax, which ONNX prescribes, to Python's."""

import re
import sys
import unicodedata
from functools import cache
from itertools import groupby

from fusile.errors import FusileError

_POSIX_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r"\t ",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\t-\r ",
    "upper": "A-Z",
    "word": "0-9A-Z_a-z",
    "xdigit": "0-9A-Fa-f",
}
_PERL_CLASSES = {"d": "0-9", "s": r"\t\n\f\r ", "w": _POSIX_CLASSES["word"]}  # Python's reach beyond ASCII
_RESPELLED = {r"\z": r"\Z", r"\b": r"(?a:\b)", r"\B": r"(?a:\B)", "(?<": "(?P<"}

_CLASS = r"\\[pP](?:\{[^}]*\}|.)|\\[dswDSW]"
_ESCAPE = r"\\x\{[0-9A-Fa-f]+\}|\\."
_POSIX = r"\[:\^?[a-z]+:\]"
_TOKEN = re.compile(rf"\\Q.*?(?:\\E|\Z)|{_CLASS}|{_ESCAPE}|\[\^?\]?(?:{_POSIX}|\\.|[^\]\\])*+\]|\(\?<(?![=!])", re.S)
_MEMBER = re.compile(rf"{_POSIX}|{_CLASS}|{_ESCAPE}|[\[&~|]", re.S)


def python_pattern(pattern: str) -> str:
    return _TOKEN.sub(lambda found: _token(found[0]), pattern)


def _token(text: str) -> str:
    if text.startswith(r"\Q"):
        return re.escape(text[2:].removesuffix(r"\E"))
    if text.startswith("["):
        return "[" + _MEMBER.sub(lambda found: _member(found[0]), text[1:])
    if re.fullmatch(_CLASS, text):
        return f"[{_member(text)}]"
    return _RESPELLED.get(text) or _member(text)


def _member(text: str) -> str:
    """What stands for `text` between square brackets."""
    if text.startswith("[:"):
        if (name := text.strip("[^:]")) not in _POSIX_CLASSES:
            raise FusileError(f"its pattern has the unknown class {text}")
        return _ranges(_POSIX_CLASSES[name], negated="^" in text)
    if text.startswith((r"\p", r"\P")):
        return _ranges(_category(text[2:].strip("{^}")), negated=(text[1] == "P") != ("^" in text))
    if text[1:].lower() in _PERL_CLASSES:
        return _ranges(_PERL_CLASSES[text[1].lower()], negated=text[1].isupper())
    if text.startswith(r"\x{"):
        return _character(int(text[3:-1], 16))
    return text if text.startswith("\\") else re.escape(text)


def _character(code: int) -> str:
    return f"\\U{code:08x}"


@cache
def _ranges(members: str, negated: bool) -> str:
    if not negated:
        return members
    runs = re.finditer(f"[^{members}]+", "".join(map(chr, range(sys.maxunicode + 1))))
    return "".join(f"{_character(run.start())}-{_character(run.end() - 1)}" for run in runs)


@cache
def _category(name: str) -> str:
    def belongs(code: int) -> bool:
        return name == "Any" or unicodedata.category(chr(code)).startswith(name)

    runs = [list(run) for inside, run in groupby(range(sys.maxunicode + 1), belongs) if inside]
    if not runs:
        raise FusileError(f"its pattern has the class {name!r}, but only Unicode's general categories are supported")
    return "".join(f"{_character(run[0])}-{_character(run[-1])}" for run in runs)
