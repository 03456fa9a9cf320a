"""Gemma 3: norms after each sublayer too, windows with a rope of their own, and images that attend both ways."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from PIL.Image import Image

from tercet_core.models import llava
from tercet_core.models.blocks import LayerNorm, Linear
from tercet_core.models.checks import check_config, check_options
from tercet_core.models.decoder import LanguageModel, Traits, whole_norms
from tercet_core.models.family import Family, VisionFamily
from tercet_core.models.vision import Encoding, Normaliser, Picture, RMSNorm, TileEncoder, Tower, patches
from tercet_core.models.weights import Weights


class Gemma3Text(Family):
    architectures: ClassVar[tuple[str, ...]] = ("Gemma3ForCausalLM",)

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        check_config(self.text, "Gemma 3", attn_logit_softcapping=[None], final_logit_softcapping=[None])
        check_config(self.text, "Gemma 3", use_bidirectional_attention=[False, None])
        self.traits = Traits(
            head_norms=True,
            windows=True,
            before_mlp="pre_feedforward_layernorm",
            after_attention="post_attention_layernorm",
            after_mlp="post_feedforward_layernorm",
            activation=self.text.hidden_activation,
            attention_scale=self.text.query_pre_attn_scalar**-0.5,
            token_scale=self.text.hidden_size**0.5,
        )

    def decoder(self, weights: Weights) -> LanguageModel:
        return super().decoder(weights.changed(whole_norms))


class Gemma3(Gemma3Text, VisionFamily):
    architectures = ("Gemma3ForConditionalGeneration",)
    renames = llava.RENAMES
    tower_weights = llava.TOWER_WEIGHTS

    @property
    def marker(self) -> int:
        return self.config.boi_token_id

    def reach(self, embedded: np.ndarray) -> np.ndarray:
        """An image's tokens reach to its last."""
        places = np.arange(len(embedded), dtype=np.int32)
        stops = places[~(embedded & np.append(embedded[1:], False))]
        return stops[np.searchsorted(stops, places)]

    def tower(self, weights: Weights, processor: Any) -> Tower:
        return _Tower(self.config, weights.under("model"), processor.image_processor)

    def prepare(self, processor: Any, image: Image, low_detail: bool, options: Mapping[str, Any]) -> Picture:
        check_options(options, {})
        cut = processor.image_processor(
            [image], do_pan_and_scan=False, do_rescale=False, do_normalize=False, return_tensors="pt"
        )
        pixels = patches(cut["pixel_values"], self.config.vision_config.patch_size)
        return Picture(pixels.numpy(), processor.full_image_sequence)


class _Tower:
    def __init__(self, config: Any, weights: Weights, image_processor: Any) -> None:
        siglip, own, projector = config.vision_config, weights.under("vision_tower"), "multi_modal_projector"
        hidden, eps = siglip.hidden_size, siglip.layer_norm_eps
        self._across = int(config.mm_tokens_per_image**0.5)
        self._normalise = Normaliser(image_processor, weights.dtype, weights.device)
        self._encoder = TileEncoder(siglip, own, siglip.num_hidden_layers)
        self._norm = LayerNorm(own.under("post_layernorm"), hidden, eps)
        own.skip_all(r"head\.")
        self._pooled_norm = RMSNorm(weights.changed(whole_norms).under(f"{projector}.mm_soft_emb_norm"), hidden, eps)
        projection = weights.take(f"{projector}.mm_input_projection_weight", hidden, config.text_config.hidden_size)
        self._project = Linear(projection.T.contiguous())

    def __call__(self, pictures: Sequence[Picture]) -> Encoding:
        encoder, pool = self._encoder, self._encoder.side // self._across
        x = encoder.embed(self._normalise(pictures)).unflatten(0, (len(pictures), -1))
        x = yield from encoder(x + encoder.positions)
        x = torch.mean(self._norm(x).view(-1, pool, self._across, pool, x.shape[2]), (1, 3))
        return self._project(self._pooled_norm(x.flatten(0, 1)))[:, None]
