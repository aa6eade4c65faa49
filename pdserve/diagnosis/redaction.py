"""Takes secrets out of text: those whose values are known, and whatever looks like one."""

import json
import re
from collections.abc import Iterable

from pdserve.process.spec import MASK

_WORD = r"(?:token|key|keys|secret|pass(?:word|wd|phrase)?|credentials?|auth(?:orization)?|cookie)"
_QUOTE = r"""\\?["']"""
_VALUE = (
    rf"""(?:(?P<quote>{_QUOTE})(?P<quoted>[^\n]{{0,4096}}?)(?P=quote)|(?P<bare>[^\s"',\\\]}}]+))"""
)
_SCHEME = r"(?:(?:bearer|basic) )?"
_NAMED = [
    # NAME=value, NAME: value and "name": "value", also with the value on the next line
    rf"(?P<name>{_WORD}(?:_(?:id|[0-9]{{1,3}}))?(?:{_QUOTE})? ?"
    rf"(?:=|: *(?:[|>][+-]?)?(?:\n +(?![\w-]+:\s|[ -]))?) *{_SCHEME}){_VALUE}",
    # --flag value, in a command line or in a list
    rf"(?P<name>--[\w-]{{0,40}}{_WORD}(?:{_QUOTE})?,?\s+(?:- +)?)(?!--){_VALUE}",
]
_SHAPES = re.compile(
    r"\b(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|nvapi-|AIza)[\w-]{16,}"
    r"|\bA[KS]IA[A-Z0-9]{16}\b|\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"
    r"|(?<=[Bb]earer )[\w.~+/=-]{8,}|(?<=://)[^/@\s\"']{1,300}(?=@)"
    r"|(?:(?<=Signature=)|(?<=[?&]sig=))[^&\s\"'\\]+"
    r"|-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----[^-]*(?:-----END [A-Z ]{0,30}-----)?"
)
_NO_SECRET = re.compile(r"none|null|true|false|[{\[].*|", re.I)
_SHORTEST = 4


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    known = {form for value in secrets for form in (value, json.dumps(value)[1:-1])}
    for secret in sorted(known, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, MASK)
    text = _SHAPES.sub(MASK, text)
    for pattern in _NAMED:
        text = re.sub(pattern, _mask, text, flags=re.I)
    return text


def _mask(match: re.Match[str]) -> str:
    name, quote, bare = match["name"], match["quote"] or "", match["bare"]
    # A log counts tokens on every line.
    counted = bare and name.lower().startswith("token") and re.fullmatch(r"[\d.]{1,9}", bare)
    if counted or (bare and _NO_SECRET.fullmatch(bare)) or match["quoted"] == "":
        return match[0]
    return f"{name}{quote}{MASK}{quote}"
