"""A family's refusals: of a checkpoint's config at start, and of a request's image and video options."""

from collections.abc import Mapping, Sequence
from typing import Any

from tercet_common.errors import InvalidRequestError, StartError


def check_config(config: Any, part: str, **supported: Sequence[Any]) -> None:
    """Refuse a variant that would be answered wrongly. A field that is left out counts as None."""
    for name, values in supported.items():
        if (value := getattr(config, name, None)) not in values:
            known = ", ".join(repr(each) for each in values)
            raise StartError(f"A {part} whose {name} is {value!r} is not supported. Use a model with one of: {known}.")


def pixel_options(processor: Any) -> dict[str, range]:
    """The options that bound the pixels of an image or video processor."""
    names = ("min_pixels", "max_pixels", "size.shortest_edge", "size.longest_edge")
    return dict.fromkeys(names, range(1, processor.size["longest_edge"] + 1))


def check_options(options: Mapping[str, Any], allowed: Mapping[str, range | type], of: str = "image") -> dict[str, Any]:
    """Refuse options that are unknown or out of range. `{"size": {"a": 1}}` comes back as `{"size.a": 1}`.

    An option whose kind is `object` may have any value.
    """
    flat: dict[str, Any] = {}
    for name, value in options.items():
        flat |= {f"{name}.{key}": inner for key, inner in value.items()} if isinstance(value, dict) else {name: value}
    flat = {name: value for name, value in flat.items() if value is not None}
    for name, value in flat.items():
        kind = allowed.get(name)
        if kind is None:
            problem = f"is not known; this model takes {', '.join(allowed) or 'none'}"
        elif isinstance(kind, range) and not (type(value) is int and value in kind):
            problem = f"must be a whole number from {kind[0]} to {kind[-1]}"
        elif kind is bool and not isinstance(value, bool):
            problem = "must be true or false"
        else:
            continue
        raise InvalidRequestError(f"The {of} option {name!r} {problem}.", "mm_processor_kwargs")
    return flat
