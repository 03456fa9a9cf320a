r"""EBNF that a user wrote. It is read and changed as written, since what xgrammar prints of a grammar is another
grammar: "éa" comes back as U+0E9A, and [\^a] as [^a]."""

import re
from collections.abc import Callable

import xgrammar

_TERMINAL = re.compile(r'#.*|"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]')
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|.)")


def checked(text: str) -> str:
    """Refuses what xgrammar would take and then not enforce. Raises ValueError, or xgrammar's RuntimeError."""
    if "\0" in text:  # it stops reading there
        raise ValueError(r"it holds a NUL character; write that as \u0000")
    try:
        printed = str(xgrammar.Grammar.from_ebnf(text))
    except UnicodeDecodeError:  # its own message quotes one byte of the character
        raise ValueError("it has a character that is not ASCII outside quotes and brackets") from None
    if re.search(r"^\S+\[[^\]]*\btemperature=", printed, re.MULTILINE):
        raise ValueError("a rule cannot have a temperature of its own; set the request's")
    return text


def respell(text: str, literal: Callable[[str], str], barred: str) -> str:
    """Passes each quoted text through `literal`, and keeps the character `barred` out of each negated class."""
    if re.search(r"\bRegex\s*\(", _TERMINAL.sub("", text)):
        raise ValueError("in a tag, or after reasoning, EBNF cannot use Regex(); write it as rules")

    def terminal(match: re.Match[str]) -> str:
        if match[0].startswith("[^"):
            return f"[^\\u{ord(barred):04x}" + re.sub("^-", r"\\-", match[0][2:])
        return literal(_ESCAPE.sub(_plainly, match[0])) if match[0].startswith('"') else match[0]

    return _TERMINAL.sub(terminal, text)


def _plainly(escape: re.Match[str]) -> str:
    """Programs that write JSON strings escape the brackets and bars in special tokens' names."""
    character = chr(int(escape[1] or "0", 16))
    return character if character.isprintable() and character not in '"\\0123456789abcdefABCDEF' else escape[0]
