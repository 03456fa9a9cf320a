"""Settings from what a user wrote: a YAML file, flags or keyword arguments."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from tercet_common.errors import StartError
from tercet_common.settings import Settings


def read_config(file: Path) -> dict[str, Any]:
    """Keys are spelt as fields or as flags. Values stay text until their field reads them, so `api_key: 0123` holds."""
    try:
        root = yaml.compose(file.read_bytes(), yaml.SafeLoader)
    except (OSError, yaml.YAMLError) as error:
        raise StartError(f"Cannot read {file}: {error}") from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise StartError(f"{file} must consist of lines such as `workers: e,p,d`.")
    values: dict[str, Any] = {}
    for key, node in root.value:
        field = str(key.value).replace("-", "_")
        if field in values:
            raise StartError(f"{file} sets {field} twice, the second time on line {key.start_mark.line + 1}.", field)
        if field == "api_key" and not node.value:  # Read as null, it would leave the server open.
            raise StartError(f"{file} gives api_key no value. If the key begins with #, put it in quotes.", field)
        values[field] = _value(node)
    return {field: value for field, value in values.items() if value is not None}


def make_settings(values: Mapping[str, Any], needs_model: bool = True) -> Settings:
    for key in sorted(values.keys() - Settings.model_fields.keys()):
        close = difflib.get_close_matches(key, Settings.model_fields, 1)
        hint = f"Did you mean {close[0]}?" if close else "`tercet serve --help` lists them."
        raise StartError(f"There is no setting {key}. {hint}", key)
    if needs_model and not values.get("model"):  # As a path, an empty one would be the working directory.
        raise StartError("Name a model, as in `tercet serve HuggingFaceTB/SmolLM2-135M-Instruct`.", "model")
    try:
        return Settings(**{"model": "", **values})
    except ValidationError as error:
        faults = [
            f"{'.'.join(map(str, fault['loc']))}: {fault['msg'].removeprefix('Value error, ')}."
            for fault in error.errors()
        ]
        raise StartError(" ".join(faults)) from None


def _value(node: yaml.Node, depth: int = 0) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if depth:
        raise StartError(f"Line {node.start_mark.line + 1} of the config is nested more deeply than any setting.")
    if isinstance(node, yaml.MappingNode):
        return {str(key.value): _value(value, 1) for key, value in node.value}
    return [_value(item, 1) for item in node.value]
