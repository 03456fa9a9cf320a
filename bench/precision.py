"""What each precision does to the log-probabilities of real text: `python -m bench.precision [MODEL]`.

The text is the Python language reference, as the standard library carries it. The truth is transformers in float32.
"""

import argparse
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tercet

_SETTINGS: dict[str, dict[str, Any]] = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "FP8 KV cache": {"kv_cache_dtype": "fp8"},
    "FP8 weights": {"quantization": "fp8"},
    "FP8 for both": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
}


@torch.inference_mode()
def by_transformers(model: str, passages: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loaded, rows = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device), []
    for tokens in passages.to(device):
        rows.append(loaded(tokens[None]).logits[0, :-1].float().log_softmax(1).gather(1, tokens[1:, None])[:, 0])
    return torch.stack(rows).cpu()


def by_tercet(model: str, passages: torch.Tensor, settings: dict[str, Any]) -> torch.Tensor:
    with tercet.serve(model, kv_cache_tokens=2 * passages.shape[1], **settings) as client:
        replies = [client.complete(tokens, max_tokens=0, prompt_logprobs=0) for tokens in passages.tolist()]
    scored = passages.shape[1] - 1
    return torch.tensor([[entry.logprob for entry in reply.prompt_logprobs[-scored:]] for reply in replies])


def measure(model: str, passages: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """The truth comes first."""
    for dtype in (torch.float32, torch.bfloat16):
        yield f"transformers, {str(dtype).removeprefix('torch.')}", by_transformers(model, passages, dtype)
    for name, settings in _SETTINGS.items():
        yield f"Tercet, {name}", by_tercet(model, passages, settings)


def main() -> None:
    parser = argparse.ArgumentParser("bench.precision", description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--passages", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=512, help="in each passage")
    args = parser.parse_args()
    texts = AutoTokenizer.from_pretrained(args.model)(list(dict.fromkeys(topics.values()))).input_ids
    passages = torch.tensor([text[: args.tokens] for text in texts if len(text) >= args.tokens][: args.passages])
    print("| | Log-likelihood a token | Change | Mean error of a token |\n|---|---|---|---|")
    truth = None
    for name, logprobs in measure(args.model, passages):
        truth = logprobs if truth is None else truth
        errors = logprobs - truth
        print(f"| {name} | {logprobs.mean():.4f} | {errors.mean():+.4f} | {errors.abs().mean():.2g} |", flush=True)


if __name__ == "__main__":
    main()
