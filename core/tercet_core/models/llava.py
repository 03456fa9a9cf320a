"""What the models that are laid out as LLaVA share: a tower and a projector beside a whole language model."""

from typing import Any, ClassVar

from tercet_core.models.checks import check_config
from tercet_core.models.families.llama import Llama
from tercet_core.models.families.mistral import Mistral
from tercet_core.models.families.qwen2 import Qwen2
from tercet_core.models.families.qwen3 import Qwen3
from tercet_core.models.family import VisionFamily

RENAMES = (
    (r"^language_model\.lm_head\.", "lm_head."),
    (r"^(?=(language_model|vision_tower|multi_modal_projector)\.|image_newline$)", "model."),
    (r"^model\.language_model\.model\.", "model.language_model."),
    (r"^model\.vision_tower\.vision_model\.", "model.vision_tower."),
)
TOWER_WEIGHTS = r"model\.(vision_tower\.|multi_modal_projector\.|image_newline)"
_TEXT_TRAITS = {"llama": Llama.traits, "mistral": Mistral.traits, "qwen2": Qwen2.traits, "qwen3": Qwen3.traits}


class Llava(VisionFamily):
    """Its config may name any model for each part."""

    renames: ClassVar[tuple[tuple[str, str], ...]] = RENAMES
    tower_weights = TOWER_WEIGHTS
    tower_kind: ClassVar[str]

    def __init__(self, config: Any) -> None:
        check_config(config.text_config, "text_config", model_type=list(_TEXT_TRAITS))
        check_config(config.vision_config, "vision_config", model_type=[self.tower_kind])
        self.traits = _TEXT_TRAITS[config.text_config.model_type]
        super().__init__(config)
