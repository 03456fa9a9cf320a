"""What the models that are laid out as LLaVA share: a tower and a projector beside a whole language model."""

from typing import Any

from tercet_common.errors import StartError
from tercet_core.models.families.llama import Llama
from tercet_core.models.families.mistral import Mistral
from tercet_core.models.families.qwen2 import Qwen2
from tercet_core.models.families.qwen3 import Qwen3

RENAMES = (
    (r"^language_model\.lm_head\.", "lm_head."),
    (r"^(?=(language_model|vision_tower|multi_modal_projector)\.|image_newline$)", "model."),
    (r"^model\.language_model\.model\.", "model.language_model."),
    (r"^model\.vision_tower\.vision_model\.", "model.vision_tower."),
)
TOWER_WEIGHTS = r"model\.(vision_tower\.|multi_modal_projector\.|image_newline)"
TEXT_TRAITS = {"llama": Llama.traits, "mistral": Mistral.traits, "qwen2": Qwen2.traits, "qwen3": Qwen3.traits}


def check_kind(config: Any, part: str, *known: str) -> str:
    """A config may name any model for each of its parts."""
    if (kind := getattr(config, part).model_type) not in known:
        raise StartError(f"A {part} of type {kind} is not supported in this model. Use one with: {', '.join(known)}.")
    return kind
