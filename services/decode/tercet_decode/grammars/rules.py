"""A grammar in the making, and its text in xgrammar's EBNF."""

import functools
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tercet_decode.grammars.automata import Automaton, Characters, complement, determinize, whole

MARK = "\x1a"  # Under a structural tag, what a special token begins with.


@dataclass(eq=False)
class Rule:
    """Any one of `options`, each a sequence. With none, the rule matches nothing."""

    options: list[Sequence["Part"]]
    attribute: str = ""
    # What can come after the rule. It changes no match, and spares each mask the tokens that run past the rule's end.
    lookahead: Sequence["Part"] = ()


@dataclass(frozen=True)
class Repeat:
    """Use it only where the rule is needed at least once, here or beside it."""

    rule: Rule
    least: int
    most: int | None


Part = str | Rule | Repeat
"""A string is EBNF."""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


@functools.cache
def regex(expression: str, *lookahead: Part) -> Rule:
    """For fixed expressions. xgrammar's own Regex() takes some texts that do not match: "a0" for `a(b0{1,9})?`."""
    return hinted(states_of(determinize([whole(expression)]), lookahead=lookahead)[0])


def hinted(rule: Rule) -> Rule:
    """The way to use a rule with a lookahead. If it is used once, inside a sequence, xgrammar trusts that blindly."""
    return Rule([[rule]])


def one_of(characters: Characters, *, negated: bool = False) -> str:
    spans = complement(characters) if negated else characters
    return "[" + "^" * negated + "".join(f"\\U{start:08x}-\\U{end - 1:08x}" for start, end in spans) + "]"


def repeat_class(characters: Characters, least: int, most: int | None) -> Repeat:
    """Before a closing quote, xgrammar counts a negated class without a state for each count."""
    return Repeat(Rule([[one_of(characters, negated=True)]]), least, most)


def states_of(
    automaton: Automaton,
    end: Sequence[Part] = (),
    spell: Callable[[Characters], Iterable[Sequence[Part]]] = lambda characters: [[one_of(characters)]],
    lookahead: Sequence[Part] = (),
) -> list[Rule]:
    """A rule for each state, the start first. `spell` gives the ways to write a character, and `end` closes."""
    states = [Rule([end] if final else [], lookahead=lookahead) for final in automaton.final]
    for state, edges in zip(states, automaton.edges, strict=True):
        state.options += [[*way, states[target]] for target, characters in edges.items() for way in spell(characters)]
    return states or [Rule([])]


def to_ebnf(root: Rule) -> str:
    """Leaves out the options that can never be completed, so that no output runs into a dead end."""
    rules = _reachable(root, lambda rule: [*rule.options, rule.lookahead])
    waiting: dict[Rule, list[tuple[Rule, set[Rule]]]] = {rule: [] for rule in rules}
    ready = []
    for rule in rules:
        for option in rule.options:
            needs = set(_rules_in(option))
            for need in needs:
                waiting[need].append((rule, needs))
            if not needs:
                ready.append(rule)
    complete = set()
    for rule in ready:
        if rule not in complete:
            complete.add(rule)
            for user, needs in waiting[rule]:
                needs.remove(rule)
                if not needs:
                    ready.append(user)
    if root not in complete:
        raise ValueError("no output can satisfy it")

    options = {rule: [option for option in rule.options if complete.issuperset(_rules_in(option))] for rule in complete}
    used = _reachable(root, lambda rule: [*options[rule], rule.lookahead])
    names = {rule: f"r{number}" for number, rule in enumerate(used)}

    def write(parts: Sequence[Part]) -> str:
        return " ".join(map(write_part, parts)) or '""'

    def write_part(part: Part) -> str:
        if isinstance(part, Repeat):
            return f"{names[part.rule]}{{{part.least},{'' if part.most is None else part.most}}}"
        return part if isinstance(part, str) else names[part]

    lines = ["root ::= r0"]
    for rule, name in names.items():
        lookahead = f" (={write(rule.lookahead)})" if rule.lookahead else ""
        lines.append(f"{name}{rule.attribute} ::= {' | '.join(map(write, options[rule]))}{lookahead}")
    return "\n".join(lines)


def _rules_in(parts: Sequence[Part]) -> list[Rule]:
    return [part.rule if isinstance(part, Repeat) else part for part in parts if not isinstance(part, str)]


def _reachable(root: Rule, sequences: Callable[[Rule], list[Sequence[Part]]]) -> list[Rule]:
    rules, seen = [root], {root}
    for rule in rules:
        for parts in sequences(rule):
            for other in _rules_in(parts):
                if other not in seen:
                    seen.add(other)
                    rules.append(other)
    return rules
