"""Regular expressions as deterministic automata, so that several can hold at once, lookaheads included.

An expression becomes a graph of nodes that read a character, choose, or require two things together. A state of the
automaton has a formula for each expression: a set of options, each a set of conditions that must all hold.
"""

import functools
import itertools
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from re import _parser  # type: ignore[attr-defined]
from typing import Any

MAX_STATES = 20_000

Characters = tuple[tuple[int, int], ...]
"""Sorted, disjoint, half-open ranges of code points."""


def union(ranges: Iterable[tuple[int, int]]) -> Characters:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return tuple(merged)


def complement(characters: Characters) -> Characters:
    edges = [0, *itertools.chain(*characters), sys.maxunicode + 1]
    return tuple((start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end)


def without(characters: Characters, others: Characters) -> Characters:
    return complement(union(complement(characters) + others))


def among(text: str) -> Characters:
    return union((ord(character), ord(character) + 1) for character in text)


def holds(characters: Characters, point: int) -> bool:
    return any(start <= point < end for start, end in characters)


TEXT = complement(((0xD800, 0xE000),))


@dataclass(frozen=True)
class Automaton:
    """State 0 is the start, and every state leads to a final one. With no states, it accepts nothing."""

    edges: list[dict[int, Characters]]  # For each state, the characters that lead to each other state.
    final: list[bool]

    def as_repeat(self) -> tuple[Characters, int, int | None] | None:
        """The class and the bounds, if this is `[class]{least,most}`."""
        classes = {characters for edges in self.edges for characters in edges.values()}
        last = len(self.edges) - 1
        chain = all(list(edges) == [state + 1] for state, edges in enumerate(self.edges[:-1]))
        if len(classes) != 1 or not chain or set(self.edges[last]) - {last} or self.final != sorted(self.final):
            return None
        return classes.pop(), self.final.index(True), None if self.edges[last] else last

    def longest_run(self, *, final_too: bool) -> int | None:
        """The most states that can be passed in a row, final ones counting or not. None if there is no limit."""
        states = {state for state, final in enumerate(self.final) if final_too or not final}
        for length in itertools.count():
            if not states:
                return length
            earlier = {state for state in states if not states.isdisjoint(self.edges[state])}
            if earlier == states:
                break
            states = earlier
        return None


@dataclass(eq=False)
class _Node:
    """`read` takes one of `characters`; `end` holds at the end of the text and `start` before its first character."""

    kind: str  # read, end, start, or, and, not
    next: list["_Node"] = field(default_factory=list)
    characters: Characters = ()


# A condition is a read or end node, or a formula that must not hold.
_Formula = frozenset[frozenset[Any]]
_TRUE: _Formula = frozenset([frozenset()])
_END, _ANYTHING = _Node("end"), _Node("and")


def group(expression: str) -> str:
    """A user's expression as a part of a larger one. It may name its groups as JavaScript does."""
    expression = re.sub(r"(?<!\\)\(\?<(?=\w+>)", "(?P<", expression)
    try:
        _parser.parse(expression)
    except (re.error, OverflowError) as error:
        raise ValueError(str(error)) from None
    flags = re.match(r"\(\?([a-z]+)\)", expression)
    return f"(?{flags[1]}:{expression[flags.end() :]})" if flags else f"(?:{expression})"


def whole(expression: str) -> str:
    return group(expression) + r"\Z"


def determinize(expressions: Sequence[str], alphabet: Characters = TEXT, divisor: int = 1) -> Automaton:
    """The texts that all expressions match from their start, and whose digits, as one number, `divisor` divides."""
    graph = _Graph()
    parts = [graph.parse(expression) for expression in expressions]
    if divisor > 1:
        parts.append(graph.multiples(divisor))
    classes = _partition(graph.classes, alphabet)
    closures = functools.cache(_close)
    members = functools.cache(lambda characters: {c[0][0] for c in classes if holds(characters, c[0][0])})

    @functools.cache
    def step(formula: _Formula, point: int) -> _Formula:
        return _any(_all(read(condition, point) for condition in option) for option in formula)

    def read(condition: Any, point: int) -> _Formula:
        if isinstance(condition, frozenset):
            return _not(step(condition, point))
        return closures(condition.next[0]) if point in members(condition.characters) else frozenset()

    states = [tuple(_close(part, at_start=True) for part in parts)]
    numbers = {states[0]: 0}
    table: list[list[int]] = []
    for state in states:
        table.append([])
        for characters in classes:
            target = tuple(step(formula, characters[0][0]) for formula in state)
            if not all(target):
                target = (frozenset(),)
            if target not in numbers:
                numbers[target] = len(states)
                states.append(target)
            table[-1].append(numbers[target])
        if len(states) > MAX_STATES:
            raise ValueError(f"it needs more than {MAX_STATES:,} states")
    return _reduce(table, [all(map(_ends, state)) for state in states], classes)


class _Graph:
    def __init__(self) -> None:
        self.classes: set[Characters] = set()
        self._reads = 0

    def parse(self, expression: str) -> _Node:
        parsed = _parser.parse(expression)
        return self._sequence(parsed, _ANYTHING, parsed.state.flags, False)

    def multiples(self, divisor: int) -> _Node:
        remainders = [_Node("or") for _ in range(min(divisor, MAX_STATES))]
        for remainder, node in enumerate(remainders):
            node.next = [
                self._read(among(str(d)), remainders[(remainder * 10 + d) % len(remainders)]) for d in range(10)
            ]
        remainders[0].next += [_END, self._read(among("-"), remainders[0])]
        return remainders[0]

    def _read(self, characters: Characters, then: _Node) -> _Node:
        self._reads += 1
        if self._reads > 5 * MAX_STATES:
            raise ValueError(f"it needs more than {MAX_STATES:,} states")
        self.classes.add(characters)
        return _Node("read", [then], characters)

    def _sequence(self, items: Any, then: _Node, flags: int, negated: bool) -> _Node:
        if flags & re.MULTILINE:
            raise ValueError("the flag (?m) is not supported")
        for operation, value in reversed(items):
            then = self._item(operation.name, value, then, flags, negated)
        return then

    def _item(self, kind: str, value: Any, then: _Node, flags: int, negated: bool) -> _Node:
        match kind:
            case "LITERAL" | "NOT_LITERAL" | "IN" | "ANY":
                return self._read(_characters(kind, value, flags, negated), then)
            case "BRANCH":
                return _Node("or", [self._sequence(branch, then, flags, negated) for branch in value[1]])
            case "SUBPATTERN":
                return self._sequence(value[3], then, (flags | value[1]) & ~value[2], negated)
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, body = value
                if most == _parser.MAXREPEAT:
                    node = _Node("or", [then])
                    node.next.append(self._sequence(body, node, flags, negated))
                else:
                    node = then
                    for _ in range(most - least):
                        node = _Node("or", [then, self._sequence(body, node, flags, negated)])
                for _ in range(least):
                    node = self._sequence(body, node, flags, negated)
                return node
            case "AT" if value.name.startswith("AT_BEGINNING"):
                return _Node("start", [then])
            case "AT" if value.name.startswith("AT_END"):
                end = _END
                if negated and value.name == "AT_END":  # Python's $ also holds before a last newline.
                    end = _Node("or", [_END, self._read(among("\n"), _END)])
                return _Node("and", [end, then])
            case "ASSERT" if value[0] > 0:
                return _Node("and", [self._sequence(value[1], _ANYTHING, flags, negated), then])
            case "ASSERT_NOT" if value[0] > 0:
                return _Node("and", [_Node("not", [self._sequence(value[1], _ANYTHING, flags, not negated)]), then])
            case "FAILURE":
                return _Node("or")
        names = {"AT": "a word boundary", "ASSERT": "a lookbehind", "GROUPREF": "a back-reference"}
        raise ValueError(f"{names.get(kind.partition('_')[0], 'an atomic group or repeat')} is not supported")


def _characters(kind: str, value: Any, flags: int, wide: bool) -> Characters:
    """Python and JavaScript differ on classes such as \\w. This is what both take or, if `wide`, what either does."""
    match kind:
        case "ANY":
            return complement(among("" if flags & re.DOTALL else "\n" if wide else "\n\r\u2028\u2029"))
        case "NOT_LITERAL":
            return complement(_characters("LITERAL", value, flags, not wide))
        case "IN" if value[0][0].name == "NEGATE":
            return complement(_characters("IN", value[1:], flags, not wide))
        case "IN":
            return union(span for item, argument in value for span in _characters(item.name, argument, flags, wide))
        case "CATEGORY":
            escape = "\\" + value.name.rpartition("_")[2][0].lower()
            if "NOT" in value.name:
                return complement(_matching(escape, not wide))
            return _matching(escape, wide)
    first, last = value if kind == "RANGE" else (value, value)
    cased = "".join(map(chr, range(first, last + 1))) if flags & re.IGNORECASE else ""
    others = "".join(other for other in map(str.swapcase, cased) if len(other) == 1)
    return union([(first, last + 1), *among(others)])


@functools.cache
def _matching(escape: str, wide: bool) -> Characters:
    everything = "".join(map(chr, range(sys.maxunicode + 1 if wide else 128)))
    found = union(match.span() for match in re.finditer(escape + "+", everything, 0 if wide else re.ASCII))
    return union(found + among("\ufeff")) if wide and escape == r"\s" else found


def _partition(classes: Iterable[Characters], alphabet: Characters) -> list[Characters]:
    """Splits the alphabet into the groups of characters that no class tells apart."""
    toggles: dict[int, int] = {}
    for bit, characters in enumerate([alphabet, *classes]):
        for point in itertools.chain(*characters):
            toggles[point] = toggles.get(point, 0) ^ 1 << bit
    groups: dict[int, list[tuple[int, int]]] = {}
    inside = 0
    for start, end in itertools.pairwise(sorted(toggles)):
        inside ^= toggles[start]
        if inside & 1:
            groups.setdefault(inside, []).append((start, end))
    return [tuple(group) for group in groups.values()]


def _close(node: _Node, at_start: bool = False, entered: tuple[_Node, ...] = ()) -> _Formula:
    """Follows everything that reads no character."""
    options: list[_Formula] = []
    nodes, seen = [node], {node}
    for node in nodes:
        if node.kind in ("read", "end"):
            options.append(frozenset([frozenset([node])]))
        elif node.kind == "and":
            if node not in entered:  # Going round a loop without reading adds nothing.
                options.append(_all(_close(part, at_start, (*entered, node)) for part in node.next))
        elif node.kind == "not":
            options.append(_not(_close(node.next[0], at_start)))
        elif node.kind == "or" or at_start:
            nodes += [following for following in node.next if following not in seen]
            seen.update(node.next)
    return _any(options)


def _any(formulas: Iterable[_Formula]) -> _Formula:
    options: _Formula = frozenset().union(*formulas)
    return _TRUE if frozenset() in options else options


def _all(formulas: Iterable[_Formula]) -> _Formula:
    return frozenset(frozenset().union(*options) for options in itertools.product(*formulas))


def _not(formula: _Formula) -> _Formula:
    return frozenset() if formula == _TRUE else frozenset([frozenset([formula])]) if formula else _TRUE


def _ends(formula: _Formula) -> bool:
    return any(all(not _ends(c) if isinstance(c, frozenset) else c is _END for c in option) for option in formula)


def _reduce(table: list[list[int]], final: list[bool], classes: list[Characters]) -> Automaton:
    """Drops the states that lead nowhere and merges those that are alike: each costs a pass over the vocabulary."""
    sources: list[set[int]] = [set() for _ in table]
    for state, row in enumerate(table):
        for target in row:
            sources[target].add(state)
    live = frontier = {state for state, ends in enumerate(final) if ends}
    while frontier:
        frontier = {source for state in frontier for source in sources[state]} - live
        live = live | frontier
    if 0 not in live:
        return Automaton([], [])

    states = sorted(live)
    blocks = {state: int(final[state]) for state in states}
    for _ in range(64):  # Moore's refinement takes a round for each state of a chain, which it would not shorten.
        kinds: dict[tuple[int | None, ...], int] = {}
        count = len(set(blocks.values()))
        blocks = {s: kinds.setdefault((blocks[s], *map(blocks.get, table[s])), len(kinds)) for s in states}
        if len(kinds) == count:
            break
    else:
        blocks = {state: number for number, state in enumerate(states)}

    kept = list({block: state for state, block in blocks.items()}.values())
    edges = []
    for state in kept:
        spans: dict[int, list[tuple[int, int]]] = {}
        for target, characters in zip(table[state], classes, strict=True):
            if target in blocks:
                spans.setdefault(blocks[target], []).extend(characters)
        edges.append({target: union(ranges) for target, ranges in spans.items()})
    return Automaton(edges, [final[state] for state in kept])
