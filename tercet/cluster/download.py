"""From MODEL to a local folder, fetching only the files that serving reads."""

import hashlib
import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from tercet_common.errors import StartError
from tercet_common.settings import Settings

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt"]
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
_VILA_PARTS = ["llm/", "vision_tower/", "mm_projector/"]  # each a model of its own
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


def fetch_model(
    settings: Settings, progress: Callable[[str], None], weights: bool = True, sizes: Collection[int] = ()
) -> Path:
    """`sizes` are the numbers of ranks that the model is to be split into."""
    name = settings.model
    if (folder := Path(name).expanduser()).is_dir():
        if settings.revision:
            raise StartError(f"--revision is for a Hugging Face name, and {name} is a folder.", "revision")
        return folder.resolve()
    if name.startswith(("/", ".", "~")):
        raise StartError(f"There is no folder {name}. MODEL is a folder or a Hugging Face name.", "model")

    progress(f"Looking up {name}")
    folder = _snapshot(name, allow_patterns=_SMALL_FILES, ignore_patterns=["*/*"], revision=settings.revision)
    if any(parts := _parts(folder)):
        _snapshot(name, allow_patterns=[part + file for part in parts for file in _SMALL_FILES], revision=folder.name)
    if settings.load_format == "dummy":
        return folder
    if not weights:
        return _snapshot(name, allow_patterns=["config.json", _NAMED_TEMPLATES], revision=folder.name)
    if _read(folder / "config.json").get("model_type") == "phi4_multimodal":  # without it, images would be misread
        _snapshot(name, allow_patterns=["vision-lora/adapter_*"], revision=folder.name)
    if not (files := _all_lacking_weights(folder)):
        return folder

    from tercet.compose import check_model  # slow to import, but far quicker than a download in vain

    check_model(settings, folder, sizes)
    progress(f"Downloading the weights of {name}")
    return _snapshot(name, allow_patterns=[*files, _NAMED_TEMPLATES], revision=folder.name)


def weights_to_fetch(settings: Settings, folder: Path) -> int:
    """Their bytes, as the hub gives them to this user. `folder` is what `fetch_model` returned without weights."""
    if Path(settings.model).expanduser().is_dir() or not (files := _all_lacking_weights(folder)):
        return 0
    listed = _ask_hub(settings.model, allow_patterns=files, revision=folder.name, dry_run=True)
    return sum(file.file_size for file in listed if file.will_download)


def _parts(folder: Path) -> list[str]:
    return _VILA_PARTS if "llm_cfg" in _read(folder / "config.json") else [""]


def _all_lacking_weights(folder: Path) -> list[str]:
    return [part + file for part in _parts(folder) for file in _lacking_weights(folder / part)]


def _lacking_weights(folder: Path) -> list[str]:
    files = set(_read(folder / _INDEX)["weight_map"].values()) if (folder / _INDEX).exists() else {_WEIGHTS}
    whole = (folder / _WEIGHTS).exists() or all((folder / file).exists() for file in files)
    return [] if whole else sorted(files | {_WEIGHTS})


def edition_of(folder: Path) -> str:
    """A digest of what routers and workers must read alike."""
    digest = hashlib.sha256(json.dumps(_read(folder / "config.json"), sort_keys=True).encode())
    for part in _parts(folder):
        if (file := folder / part / "tokenizer.json").exists():
            digest.update(json.dumps(_read(file), sort_keys=True).encode())
    return digest.hexdigest()[:8]


def has_encoder(folder: Path) -> bool:
    config = _read(folder / "config.json")
    # Phi-4-multimodal, as published, has `embd_layer` instead of a vision_config, and VILA has its own name.
    return any(config.get(name) for name in ("vision_config", "embd_layer", "vision_tower_cfg", "is_encoder_decoder"))


def _read(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise StartError(f"Cannot read {file}: {error}. MODEL must be in transformers' format.", "model") from None


def _snapshot(name: str, **which: Any) -> Path:
    return Path(_ask_hub(name, **which))


def _ask_hub(name: str, **which: Any) -> Any:
    from huggingface_hub import errors, snapshot_download

    try:
        return snapshot_download(name, **which)
    except errors.RevisionNotFoundError:
        raise StartError(f"{name} has no revision {which['revision']!r}. Check --revision.", "revision") from None
    except errors.GatedRepoError:
        raise StartError(f"{name} is gated. Ask for access on its Hugging Face page, and set HF_TOKEN.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise StartError(
            f"{name!r} is neither a folder nor a Hugging Face model. Check its spelling; if private, set HF_TOKEN."
        ) from None
    except OSError as error:
        raise StartError(
            f"Cannot fetch {name}. Check its spelling and the network, or give a folder. {error}"
        ) from None
