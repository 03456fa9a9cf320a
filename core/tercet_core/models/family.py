"""What a model family provides, and finding the family of a checkpoint.

Every worker imports every family. torchvision and transformers' processors and models take seconds to import, so they
are named only inside the functions that use them.
"""

import importlib
import json
import pkgutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import transformers
from PIL import Image
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig

from tercet_common.errors import StartError
from tercet_common.vocabulary import load_tokenizer
from tercet_core.models import families, quantised
from tercet_core.models.decoder import Decoder, LanguageModel, Traits
from tercet_core.models.rope import check_rope, ropes_of, short_context
from tercet_core.models.vision import Picture, Tower
from tercet_core.models.weights import Weights, weight_files
from tercet_proto import workers_pb2 as pb

_FAMILIES: dict[str, type["Family"]] = {}


class Family:
    """A subclass in `families/` is found by itself."""

    architectures: ClassVar[tuple[str, ...]] = ()
    renames: ClassVar[tuple[tuple[str, str], ...]] = ()
    """From the weight names of older checkpoints to today's."""
    body = "model"
    """The prefix of the language model's weights, but for its head."""
    traits = Traits()

    def __init_subclass__(cls) -> None:
        _FAMILIES.update(dict.fromkeys(vars(cls).get("architectures", ()), cls))

    def __init__(self, config: Any) -> None:
        self.config = config
        self.text = config.get_text_config()
        self.short_context: int | None = None
        """Under long-rope, a sequence that is longer than this is computed with other frequencies throughout."""
        if not config.is_encoder_decoder:
            check_rope(self.text)
            self.short_context = short_context(self.text)

    @staticmethod
    def read_config(folder: Path, stated: dict[str, Any]) -> Any:
        """`stated` is what config.json holds."""
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)

    def files(self, folder: Path) -> list[Path]:
        return weight_files(folder)

    def generation_config(self, folder: Path) -> Any:
        """The checkpoint's end tokens, and its defaults for decoding."""
        if not (file := folder / "generation_config.json").exists():
            return GenerationConfig.from_model_config(self.config)
        try:
            return GenerationConfig.from_pretrained(folder)
        except (OSError, TypeError, ValueError) as error:
            raise StartError(f"{file} is not valid: {error}") from None

    @property
    def context(self) -> int:
        # YaRN is often switched on by adding a factor to a config whose stated length is still the original one.
        yarns = [rope for rope in ropes_of(self.text).values() if rope["rope_type"] == "yarn"]
        stretched = [int(rope["original_max_position_embeddings"] * (rope["factor"] or 1)) for rope in yarns]
        return max([self.text.max_position_embeddings, *stretched])

    def decoder(self, weights: Weights) -> LanguageModel:
        return Decoder(self.text, weights, self.body, self.config.tie_word_embeddings, self.traits)

    def positions(self, length: int, images: Sequence[pb.ImageLayout]) -> np.ndarray:
        """[axes, length]: the rotary positions of a prompt."""
        return np.arange(length, dtype=np.int32)[None]

    def reach(self, embedded: np.ndarray) -> np.ndarray:
        """The last place that each token of a prompt attends to, given whether each stands for an embedding. A chunk
        never ends short of its last token's."""
        return np.arange(len(embedded), dtype=np.int32)


class TowerFamily(Family):
    """A model with something to encode."""

    tower_weights: ClassVar[str]
    """A regular expression for the names of the weights that only the encoder holds."""
    planes = 1

    def tower(self, weights: Weights, processor: Any) -> Tower:
        raise NotImplementedError


class VisionFamily(TowerFamily):
    body = "model.language_model"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        if self.placeholder >= self.text.vocab_size:
            raise StartError(f"The image token {self.placeholder} is past the vocab_size of {self.text.vocab_size}.")

    @property
    def marker(self) -> int:
        """The token that a chat template writes for an image."""
        return self.placeholder

    @property
    def placeholder(self) -> int:
        """The token that stands for an embedding."""
        return self.config.image_token_id

    def processor(self, folder: Path) -> Any:
        """What `prepare` and `tower` are given. It has a `tokenizer` and an `image_processor`."""
        return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)

    def placeholders(self, processor: Any, count: int) -> str:
        return processor.tokenizer.convert_ids_to_tokens(self.placeholder) * count

    def prepare(self, processor: Any, image: Image.Image, low_detail: bool, options: Mapping[str, Any]) -> Picture:
        """Runs in a helper process. `options` come from the request, unchecked."""
        raise NotImplementedError

    def blank(self, processor: Any) -> Picture:
        """To warm up with."""
        return self.prepare(processor, Image.new("RGB", (256, 256)), True, {})


class Processor(NamedTuple):
    """For a checkpoint whose own processor is code that it carries."""

    tokenizer: Any
    image_processor: Any

    @staticmethod
    def load(folder: Path, images: Any) -> "Processor":
        """`images` is transformers' class for the image processor."""
        return Processor(load_tokenizer(folder), images.from_pretrained(folder))


def assembled_config(stated: dict[str, Any], text: Any, **more: Any) -> Any:
    """For a model that transformers has no class for: config.json's fields, around its language model's config."""
    config = PreTrainedConfig()
    vars(config).update(stated | more, text_config=text, tie_word_embeddings=text.tie_word_embeddings)
    return config


def registered() -> Mapping[str, type[Family]]:
    """By architecture."""
    for module in pkgutil.iter_modules(families.__path__):
        importlib.import_module(f"{families.__name__}.{module.name}")
    return _FAMILIES


def family_of(folder: Path) -> Family:
    try:
        stated = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise StartError(f"{folder} has no readable config.json ({error}). Name a Hugging Face model folder.") from None
    architecture = (stated.get("architectures") or [stated.get("model_type")])[0]
    if architecture not in registered():
        raise StartError(
            f"The architecture {architecture} is not supported. Use one of: {', '.join(sorted(_FAMILIES))}."
        )
    if quantisation := stated.get("quantization_config") or quantised.stated_apart(folder):
        quantised.check(quantisation)
    try:
        config = _FAMILIES[architecture].read_config(folder, stated)
    except KeyError as error:
        raise StartError(f"{folder / 'config.json'} is not valid: it lacks or misnames {error}.") from None
    except Exception as error:  # transformers' checks raise many kinds
        raise StartError(f"{folder / 'config.json'} is not valid: {error}") from None
    return _FAMILIES[architecture](config)
