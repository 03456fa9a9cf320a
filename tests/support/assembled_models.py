"""What the builders and oracles share for the models that transformers has no class for.

The oracles put transformers' language models and towers together as the publishers' code does, in plain torch. They
share no code with Tercet's towers.
"""

import io
import itertools
import json
import math

import torch
import transformers as hf
from PIL import Image
from torchvision.transforms.functional import normalize

from tests.support.models import _PIXELS, _randomise
from tests.support.oracle import Oracle

_SIGLIP = {"hidden_size": 32, "intermediate_size": 44, "num_hidden_layers": 3, "num_attention_heads": 2}
_SIGLIP |= {"model_type": "siglip_vision_model", "image_size": 42, "patch_size": 8}  # 5 patches, and 2 pixels over


class Assembled(Oracle):
    marker = "<image>"

    def __init__(self, folder, tokenizer, model):
        self.config = json.loads((folder / "config.json").read_bytes())
        self.processor, self.encodes_text = True, False
        self._use(tokenizer, model)

    def embed(self, image, **options):
        """What an image becomes in a prompt: texts, and [tokens, hidden] tensors."""
        raise NotImplementedError

    @torch.no_grad()
    def parts(self, file, options):
        return self.embed(Image.open(io.BytesIO(file)).convert("RGB"), **options)

    @torch.no_grad()
    def inputs(self, request):
        if not request.HasField("chat"):
            return super().inputs(request)
        messages, tensors, options = [], [], json.loads(request.chat.image_options_json or "{}")
        for message in request.chat.messages:
            parts = []
            for part in message.content:
                parts += self.parts(part.image.data, options) if part.HasField("image") else [part.text]
            tensors += [part for part in parts if torch.is_tensor(part)]
            content = "".join(self.marker if torch.is_tensor(part) else part for part in parts)
            messages.append({"role": message.role, "content": content})
        first, *rest = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False).split(
            self.marker
        )
        rows = [self.embed_text(first, first=True)]
        for tensor, text in zip(tensors, rest, strict=True):
            rows += [tensor, self.embed_text(text)]
        rows = torch.cat(rows)[None]
        return {"input_ids": torch.zeros(rows.shape[:2], dtype=torch.int64), "inputs_embeds": rows}

    def _run(self, inputs, **options):
        """The prompt's rows replace the first embeddings that are looked up. Nemotron-H's `generate` takes no rows."""
        inputs = dict(inputs)
        waiting = [inputs.pop("inputs_embeds")] if "inputs_embeds" in inputs else []

        def replace(table, ids, rows):
            return waiting.pop().expand_as(rows).clone() if waiting else rows

        with self.model.get_input_embeddings().register_forward_hook(replace):
            return super()._run(inputs, **options)

    def embed_text(self, text, first=False):
        tokens = self.tokenizer.encode(text, add_special_tokens=first)
        return self.model.get_input_embeddings()(torch.tensor(tokens, dtype=torch.int64))


def _closest_grid(image, tile, least, most):
    """Columns and rows. Of grids that are as near in shape, a larger one wins if the image covers half of it."""
    grids = [grid for grid in itertools.product(range(1, most + 1), repeat=2) if least <= math.prod(grid) <= most]
    errors = {grid: abs(image.width / image.height - grid[0] / grid[1]) for grid in sorted(grids, key=math.prod)}
    near = [grid for grid in errors if errors[grid] == min(errors.values())]
    return [near[0], *(grid for grid in near if image.width * image.height > tile**2 * math.prod(grid) / 2)][-1]


def _tiles(pixels, tile):
    """[channels, height, width], row by row."""
    return [piece for row in pixels.split(tile, 1) for piece in row.split(tile, 2)]


def _whole(tiles, columns):
    return torch.cat([torch.cat(list(row), 2) for row in tiles.split(columns)], 1)


def _siglip_features(tower, tiles):
    """[tiles, channels, side, side], from before the last block."""
    pixels = normalize(torch.stack(tiles), _PIXELS["image_mean"], _PIXELS["image_std"])
    side = tower.config.image_size // tower.config.patch_size
    return tower(pixels, output_hidden_states=True).hidden_states[-2].mT.unflatten(2, (side, side))


def _siglip(config):
    return _randomise(hf.SiglipVisionModel(hf.AutoConfig.for_model(**config))).eval()


def _prefixed(prefix, weights):
    return {prefix + name.removeprefix("vision_model."): weight.contiguous() for name, weight in weights.items()}


def _write_json(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def _never_run(folder, target):
    (folder / f"{target.split('.')[0]}.py").write_text("raise SystemExit('Code from the checkpoint was run.')\n")
    return target


def _loaded(kind, config, weights, prefix):
    own = {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}
    model, report = kind.from_pretrained(
        None, config=config, state_dict=own, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model
