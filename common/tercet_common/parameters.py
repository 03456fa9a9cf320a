"""A tool's arguments as tags: `<parameter=KEY>`, the value and `</parameter>`, each on a new line.

Strings are bare there and other values are JSON, so only the schema can tell 7 from "7". This is the rule that the
router reads by. The grammar allows only what gives a valid value when it is read so.
"""

from collections.abc import Collection
from typing import Any
from urllib.parse import unquote

KEY_START, KEY_END, VALUE_END = "<parameter=", ">\n", "\n</parameter>"
CLOSING_TAG = VALUE_END.lstrip()
# Within a line, a closing tag ends a value only before the next tag of the call: a string may well hold XML.
VALUE_ENDS = tuple(sorted([VALUE_END, f"{CLOSING_TAG}\n{KEY_START}", f"{CLOSING_TAG}\n</function>"]))
WORDS = {"True": "true", "False": "false", "None": "null"}  # Templates print these as Python does.
_LOOKS = {
    "null": r"(null|None)\Z",
    "boolean": r"([tT]rue|[fF]alse)\Z",
    "integer": r"-?(0|[1-9][0-9]*)\Z",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?\Z",
    "array": r"\[",
    "object": r"\{",
}
_ANY = frozenset(_LOOKS)
_NAMES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def json_look(types: Collection[str]) -> str:
    """An expression that matches from a value's start if it is JSON of one of these types. Any other is a string."""
    return "|".join(look for name, look in _LOOKS.items() if name in types) or "(?!)"


class Parameters:
    def __init__(self, root: Any) -> None:
        self._root = root
        self._known: dict[int, frozenset[str]] = {}
        self.declared: dict[Any, list[Any]] = {}
        self._others: list[Any] = []
        parts, seen = [root], set()
        for part in parts:
            if isinstance(part, dict) and id(part) not in seen:
                seen.add(id(part))
                parts += [self._target(part), *part.get("allOf", []), *part.get("anyOf", []), *part.get("oneOf", [])]
                for key, schema in part.get("properties", {}).items():
                    self.declared.setdefault(key, []).append(schema)
                self._others += part.get("patternProperties", {}).values()
                self._others += [part["additionalProperties"]] if "additionalProperties" in part else []

    def types(self, key: str | None) -> frozenset[str]:
        """What the key's value may be, other than a string. None stands for any key that is not declared."""
        return self._either(self.declared.get(key) or self._others or [True])

    def _either(self, schemas: list[Any]) -> frozenset[str]:
        return frozenset().union(*map(self._types, schemas))

    def _types(self, schema: Any) -> frozenset[str]:
        if not isinstance(schema, dict):
            return _ANY if schema else frozenset()
        if id(schema) not in self._known:
            self._known[id(schema)] = _ANY  # For a reference back to here.
            limits = [self._types(part) for part in (self._target(schema), *schema.get("allOf", []))]
            limits += [self._either(schema[keyword]) for keyword in ("anyOf", "oneOf") if keyword in schema]
            named = schema.get("type", _ANY)
            lists = [[named] if isinstance(named, str) else named]
            if values := [schema["const"]] if "const" in schema else schema.get("enum"):
                lists.append({_NAMES.get(type(value)) for value in values})
            limits += [frozenset([*names, "integer"] if "number" in names else names) for names in lists]
            self._known[id(schema)] = _ANY.intersection(*limits) | ({"null"} if schema.get("nullable") else set())
        return self._known[id(schema)]

    def _target(self, schema: dict[str, Any]) -> Any:
        """What a $ref's pointer leads to. Without one, the schema that allows everything."""
        _, _, pointer = unquote(schema.get("$ref", "")).partition("#")
        node = self._root if pointer.startswith("/") or schema.get("$ref") == "#" else True
        for step in pointer.split("/")[1:]:
            entries = {str(place): item for place, item in enumerate(node)} if isinstance(node, list) else node
            node = entries.get(step.replace("~1", "/").replace("~0", "~"), True) if isinstance(entries, dict) else True
        return node
