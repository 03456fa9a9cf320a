"""Rules for JSON strings and numbers under a schema's patterns, formats and bounds."""

import functools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

from tercet_decode.grammars.automata import TEXT, Characters, among, determinize, group, holds, union, whole, without
from tercet_decode.grammars.rules import MARK, Part, Rule, hinted, literal, one_of, regex, repeat_class, states_of

QUOTE = literal('"')
_AFTER_VALUE = r"[ \n\t]* [,}\]:]"
_ESCAPED = '"\\\n\t\r\b\f'
_BARE = without(TEXT, union([(0, 32), *among(_ESCAPED)]))
_WRITABLE = union(_BARE + among(_ESCAPED))
# From this maxLength on, xgrammar counts the characters. That costs nothing to compile, but is slow near the limit.
_LONG = 256

_HEX = "[0-9a-fA-F]"
_CODE_POINT = regex(rf"(?![dD][89a-fA-F]){_HEX}{{4}}|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}")
_REST_OF_STRING = Rule([[QUOTE]], lookahead=[_AFTER_VALUE])
_REST_OF_STRING.options += [
    [*character, _REST_OF_STRING]
    for character in ([one_of(_BARE)], [r'"\\" ["\\/bfnrt]'], [literal(r"\u"), _CODE_POINT])
]
# Digits are limited, so that a model cannot go on for ever and any JSON parser takes the number.
_INTEGER = r"-?(0|[1-9]\d{0,18})"
_NUMBER = _INTEGER + r"(\.\d{1,17})?([eE][+-]?\d{1,2})?"

_LEAP_YEAR = r"\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00"
_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = rf"(?!0000)(\d{{4}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,6}})?(Z|[+-]{_CLOCK})"
_SPAN = r"T(N+H(N+M(N+S)?)?|N+M(N+S)?|N+S)"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_GROUP = f"{_HEX}{{1,4}}"
_HOST = r"([a-z0-9](-?[a-z0-9]){0,19}\.){1,3}[a-z]{2,12}"
_IN_URI = rf"([\w.~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"
_URI = rf"https?://{_HOST}(:[1-9]\d{{0,3}})?([/?]{_IN_URI})?(#{_IN_URI})?"
_EMAIL = r"[\w+-]+(\.[\w+-]+)*@([a-zA-Z0-9]+(-[a-zA-Z0-9]+)*\.)+[a-zA-Z]{2,12}"
_SHORT_EMAIL = rf"[\w+-](\.?[\w+-]){{0,23}}@{_HOST}"  # Far fewer states than counting the whole.
_POINTER = "(/([^~/]|~[01])*)*"

# Each is the usual part of its format, which every validator takes.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(N+W|(N+Y(N+M(N+D)?)?|N+M(N+D)?|N+D)({_SPAN})?|{_SPAN})".replace("N+", r"\d{1,4}"),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    **{f"uuid{v}": f"{_HEX}{{8}}-{_HEX}{{4}}-{v}{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}" for v in range(1, 9)},
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"{_GROUP}(:{_GROUP}){{7}}|({_GROUP}(:{_GROUP}){{0,3}})?::({_GROUP}(:{_GROUP}){{0,2}})?",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d?)(#|{_POINTER})",
    **dict.fromkeys(["email", "idn-email"], _EMAIL),
    **dict.fromkeys(["hostname", "idn-hostname"], _HOST),
    **dict.fromkeys(["uri", "iri"], _URI),
    **dict.fromkeys(["uri-reference", "iri-reference"], f"{_URI}|/(?!/){_IN_URI}"),
}
UNENFORCEABLE_FORMATS = ("regex", "uri-template")


def formats(names: Sequence[str], most: int | None) -> list[str]:
    """Expressions for the formats that have one. Other names, such as `password`, only describe."""
    known = {**FORMATS, **dict.fromkeys(["email", "idn-email"], _SHORT_EMAIL)} if most and most >= 100 else FORMATS
    return [whole(known[name]) for name in names if name in known]


def anywhere(pattern: str) -> str:
    """A schema's pattern need not start at the start."""
    return "(?s:.*)" + group(pattern)


def is_writable(text: str) -> bool:
    """Whether a bare string may have these characters."""
    return all(holds(_WRITABLE, ord(character)) for character in text)


@dataclass(frozen=True)
class End:
    """What follows a bare string, which has no quotes or escapes."""

    tag: str
    marks: tuple[str, ...]  # Where the reader stops. Each holds the tag and a line break.
    newline: Literal["", "optional", "required"] = ""  # Before the tag. The reader drops one.

    @functools.cached_property
    def closing(self) -> Part:
        apart, close = literal("\n" + self.tag), literal(self.tag)
        if self.newline == "optional":
            return Rule([[apart], [close]])
        return apart if self.newline else close


def needs_last_newline(expression: str) -> bool:
    """Whether some text matches only with the newline at its end."""
    automaton = determinize([expression], _WRITABLE)
    return any(
        not final and automaton.final[target] and holds(characters, ord("\n"))
        for final, edges in zip(automaton.final, automaton.edges, strict=True)
        for target, characters in edges.items()
    )


@functools.lru_cache(256)
def string(expressions: tuple[str, ...] = (), least: int = 0, most: int | None = None, end: End | None = None) -> Rule:
    """A string of `least` to `most` characters that every expression matches from its start.

    With `end` it is bare. If the newline there is optional, no expression may need a last newline.
    """
    opening, closing, spell = ([], end.closing, _bare) if end else ([QUOTE], QUOTE, _spell)
    if most is not None and most < least:
        return Rule([])
    if not expressions and most is None:
        if not end and not least:
            return Rule([[QUOTE, _REST_OF_STRING]])
        if end and end.newline == "optional" and least <= 1:
            return _free_string(end, empty=not least)
    automaton = determinize(expressions, _WRITABLE)
    if repeat := automaton.as_repeat():
        characters, shortest, longest = repeat
        least = max(least, shortest)
        most = min((limit for limit in (most, longest) if limit is not None), default=None)
        if most is not None and most < least:
            return Rule([])
        bare = without(characters, among("\n" if end else _ESCAPED))
        if bare and (least > 16 or (most is not None and most < _LONG)):
            # Counting a plain class is the one way that is quick both to compile and to run. It has no escapes.
            if end and end.newline:  # It is quick only before a literal whose first character is not in the class.
                texts = ("\n" + end.tag, end.tag)
                return Rule(
                    [[repeat_class(without(bare, among(text[0])), least, most), literal(text)] for text in texts]
                )
            return Rule([[*opening, repeat_class(bare, least, most), closing]])
        expressions = (whole(one_of(characters) + "*"),)
    if end:  # Where each count is a state, one line keeps them few.
        barred = "\n" if most is not None and most < _LONG else end.tag
        expressions += (f"(?!(?s:.*){re.escape(barred)})",)
        if least and end.newline == "optional":
            expressions += (rf"(?!(?s:.{{{least - 1}}})\n\Z)",)
    if least:
        expressions += (f"(?s:.{{{least}}})",)
    automaton = determinize(expressions, _WRITABLE)
    if most is not None and (automaton.longest_run(final_too=True) or most + 2) > most + 1:
        # When its count runs out, xgrammar lets the rule go on until it can end: so leave room for that.
        overrun = automaton.longest_run(final_too=False)
        if most >= _LONG and overrun is not None and overrun <= most // 2:
            counted = Rule(
                [[states_of(automaton, spell=spell, lookahead=[closing])[0]]], f"[max_chars={most - overrun}]"
            )
            return Rule([[*opening, counted, closing]])
        automaton = determinize([*expressions, whole(f"(?s:.{{0,{most}}})")], _WRITABLE)
    return Rule([[*opening, states_of(automaton, [closing], spell)[0]]])


def _free_string(end: End, *, empty: bool) -> Rule:
    """xgrammar's free text takes one pass over the vocabulary, not one for each state."""
    tag = literal(end.tag)  # The free text takes the newline before it.
    if empty:
        return Rule([[_free_text(end.marks), tag]])
    # A mark may begin in the characters before the free text, so what would be left of it is barred.
    rests = tuple(mark.removeprefix(end.tag[0]) for mark in end.marks)
    return Rule(
        [
            [one_of(without(_WRITABLE, among("\n"))), _free_text(rests), tag],
            [literal("\n"), one_of(_WRITABLE), _free_text((end.tag[1:],)), tag],
        ]
    )


@functools.cache
def _free_text(marks: tuple[str, ...]) -> Rule:
    return Rule([[f"TagDispatch(loop_after_dispatch=false, excludes=({', '.join(map(literal, (*marks, MARK)))}))"]])


def _bare(characters: Characters) -> Iterator[Sequence[Part]]:
    yield [one_of(characters)]


def _spell(characters: Characters) -> Iterator[Sequence[Part]]:
    if bare := without(characters, among(_ESCAPED)):
        yield [one_of(bare)]
    if letters := "".join(json.dumps(c)[2] for c in _ESCAPED if holds(characters, ord(c))):
        yield [literal("\\"), one_of(among(letters))]


@functools.lru_cache(256)
def number(integer: bool, bounds: tuple[tuple[str, float], ...] = (), divisor: int = 1) -> Rule:
    """Each bound is a schema's keyword, such as exclusiveMinimum, with its value."""
    if not bounds and divisor == 1:
        return regex(_INTEGER if integer else _NUMBER, _AFTER_VALUE)
    # With at most 15 digits, a fraction compares as a double just as it does in decimal.
    fraction = "" if integer else r"|-?(?=.{0,16}\Z)(0|[1-9]\d*)\.\d+"
    expressions = [whole(_INTEGER + fraction), r"(?!-[0.]*\Z)"]
    for keyword, value in bounds:
        bound = Decimal(value if abs(value) >= 2**53 else repr(value))
        above = _above(bound, or_equal=keyword in ("minimum", "exclusiveMaximum"))
        expressions.append(above if keyword.endswith("inimum") else f"(?!{above})")
    automaton = determinize(expressions, among("-.0123456789"), divisor)
    return hinted(states_of(automaton, lookahead=[_AFTER_VALUE])[0])


def _above(bound: Decimal, *, or_equal: bool) -> str:
    """How numbers above a bound begin, among those without leading zeros, exponents or minus zero."""
    if bound < 0:
        return rf"\d|-(?!{_above(bound.copy_abs(), or_equal=not or_equal)})"
    integral, _, fractional = f"{bound.copy_abs():f}".partition(".")
    fractional = fractional.rstrip("0")
    digits = f"{integral}.{fractional}"
    options = [rf"\d{{{len(integral) + 1}}}", re.escape(digits) + ("" if or_equal else "0*[1-9]")]
    if or_equal and not fractional:
        options.append(integral + r"\Z")
    for place, digit in enumerate(digits[:24]):
        if digit not in ".9":
            rest = max(len(integral) - place - 1, 0)
            options.append(rf"{re.escape(digits[:place])}[{int(digit) + 1}-9]\d{{{rest}}}")
    return "|".join(options)
