"""The punctuation and whitespace of JSON arrays and objects."""

from collections.abc import Sequence

from tercet_decode.grammars.rules import Part, Repeat, Rule, literal, regex

COLON: list[Part] = ['":"', '" "?']
_AFTER_GAP = Rule([[r'["0-9{}\[\]\-]'], ['"true"'], ['"false"'], ['"null"']])


class Layout:
    """Inside a bracket and after a comma may stand a space, or a newline and an indent: `whitespace` at most."""

    def __init__(self, whitespace: int) -> None:
        self._gap = regex(rf"( |\n[ \t]{{0,{whitespace - 1}}})?", _AFTER_GAP)
        self.comma: list[Part] = ['","', self._gap]

    def enclose(self, brackets: str, *content: Part) -> list[Part]:
        return [literal(brackets[0]), self._gap, *([*content, self._gap] if content else []), literal(brackets[1])]

    def choose(
        self, members: Sequence[tuple[Sequence[Part], bool]], least: int, most: int | None, other: Rule | None = None
    ) -> Rule:
        """Some of the members, in order and with the required ones, then any number of `other`: at least one in all."""
        least = max(least, 1)
        if most is not None and most >= len(members) and not other:
            most = None
        # after[count] is what may follow once `count` members are written. Counts that nothing tells apart are one.
        top = min(least if most is None else most, len(members))
        after = [Rule([[]] if count >= least else []) for count in range(top + 1)]
        for count, rule in enumerate(after):
            if other and count + 1 >= least and (most is None or count < most):
                more = some(Rule([[*self.comma, other]]), 0, None if most is None else most - count - 1)
                rule.options.append([*(self.comma if count else []), other, more])
        for parts, required in reversed(members):
            before = [Rule([] if required else [[rule]]) for rule in after]
            for count, rule in enumerate(before):
                if most is None or count < most:
                    rule.options.append([*(self.comma if count else []), *parts, after[min(count + 1, top)]])
            after = before
        return after[0]


def some(rule: Rule, least: int, most: int | None) -> Rule:
    if most is None and least <= 1:  # Recursion keeps the parser's state small, where a repeat would count.
        loop = Rule([[]])
        loop.options.append([rule, loop])
        return Rule([[rule, loop]]) if least else loop
    return Rule([*([] if least else [[]]), *([] if most == 0 else [[Repeat(rule, max(least, 1), most)]])])
