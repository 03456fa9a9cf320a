"""Beam search in transformers and in CTranslate2, called as libraries in float32 on the CPU.

The runner starts `python -m bench.libraries LIBRARY MODEL` in an interpreter that has the library. Each line of input
is a list of batches of completion requests, and is answered by a line of figures.
"""

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers as hf

Search = Callable[[list[list[int]], dict[str, Any]], int]
"""From prompts, and one request that stands for them all, to the number of tokens returned."""


def _transformers(name: str, config: Any, tokenizer: Any) -> Search:
    kind = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    model = kind.from_pretrained(name, dtype=torch.float32)

    def search(prompts: list[list[int]], body: dict[str, Any]) -> int:
        inputs = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
        output = model.generate(
            **inputs,
            do_sample=False,
            num_beams=body.get("best_of", body["n"]),
            num_return_sequences=body["n"],
            min_new_tokens=body["max_tokens"],
            max_new_tokens=body["max_tokens"],
        )
        return output[:, 1 if config.is_encoder_decoder else inputs["input_ids"].shape[1] :].numel()

    return search


def _ctranslate2(name: str, config: Any, tokenizer: Any) -> Search:
    import ctranslate2  # type: ignore[import-not-found]

    folder = Path("build/ctranslate2", Path(name).name)
    if not (folder / "model.bin").exists():
        ctranslate2.converters.TransformersConverter(name).convert(str(folder), quantization="float32", force=True)
    kind = ctranslate2.Translator if config.is_encoder_decoder else ctranslate2.Generator
    model = kind(str(folder), compute_type="float32", intra_threads=len(os.sched_getaffinity(0)))
    settings = hf.GenerationConfig.from_pretrained(name)

    def search(prompts: list[list[int]], body: dict[str, Any]) -> int:
        texts, length = [tokenizer.convert_ids_to_tokens(prompt) for prompt in prompts], body["max_tokens"]
        options = {
            "beam_size": body.get("best_of", body["n"]),
            "num_hypotheses": body["n"],
            "length_penalty": settings.length_penalty or 1,
            "no_repeat_ngram_size": settings.no_repeat_ngram_size or 0,
        }
        if config.is_encoder_decoder:
            results = model.translate_batch(texts, min_decoding_length=length, max_decoding_length=length, **options)
            return sum(len(tokens) for result in results for tokens in result.hypotheses)
        results = model.generate_batch(
            texts, min_length=length, max_length=length, include_prompt_in_result=False, **options
        )
        return sum(len(tokens) for result in results for tokens in result.sequences)

    return search


def main(library: str, name: str) -> None:
    answers = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):
        tokenizer = hf.AutoTokenizer.from_pretrained(name)
        load = {"transformers": _transformers, "CTranslate2": _ctranslate2}[library]
        search = load(name, hf.AutoConfig.from_pretrained(name), tokenizer)
        for line in sys.stdin:
            batches, tokens, start = json.loads(line), 0, time.perf_counter()
            for batch in batches:
                prompts = [body["prompt"] for body in batch]
                tokens += search(tokenizer(prompts).input_ids if isinstance(prompts[0], str) else prompts, batch[0])
            seconds, requests = time.perf_counter() - start, sum(map(len, batches))
            figures = {"requests_per_s": requests / seconds, "tokens_per_request": tokens / requests}
            print(json.dumps(figures), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
