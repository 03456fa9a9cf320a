"""Logits processors for tests to register. Each depends on a row's whole history, so a wrong one changes the answer."""

import functools
import math

import torch
import transformers as hf

from tests.support.models import model_folder


class _Registered(dict):
    def __str__(self):
        return "all"  # for the names of tests


PROCESSORS = _Registered(
    (name, f"tests.support.processors:{name}")
    for name in ("four", "five", "Stirring", "Counting", "failing", "spoiling", "masking", "calling")
)
_tokenizer = functools.cache(lambda: hf.AutoTokenizer.from_pretrained(model_folder("qwen3_vl")))


def _stir(history, width):
    key = sum(place * token for place, token in enumerate(history, 1)) % 1009
    return 2 * torch.sin(torch.arange(width) * (key + 1.0))


def four(req_id, logits, token_ids, stream_ptr):
    for row, history in enumerate(token_ids):
        logits[row, 0] += _stir(history, logits.shape[2]).to(logits.device)


def five(req_id, logits, token_ids, stream_ptr, client_id):
    four(req_id, logits, token_ids, stream_ptr)


class Stirring(hf.LogitsProcessor):
    """What `four` and `five` do, in transformers' form."""

    def __call__(self, input_ids, scores):
        return scores + torch.stack([_stir(history, scores.shape[1]) for history in input_ids.tolist()]).to(scores)


class Counting(hf.LogitsProcessor):
    """Has state: it favours token 100 in its first call, 101 in its second, and so on."""

    calls = 0

    def __call__(self, input_ids, scores):
        self.calls += 1
        return scores + 50 * (torch.arange(scores.shape[1], device=scores.device) == 99 + self.calls)


def calling(req_id, logits, token_ids, stream_ptr):
    """Makes the small Qwen3-VL begin a call to `weather`, then one to `clock`, and then end."""
    for row, history in enumerate(token_ids):
        *calls, rest = _tokenizer().decode(history).rpartition("assistant\n")[2].split("</function>")
        wanted = ["<function=weather>", " and <function=clock>", _tokenizer().eos_token][len(calls)]
        if wanted.startswith(rest) and wanted != rest:
            logits[row].fill_(-math.inf)[0, _tokenizer().encode(wanted[len(rest) :])[0]] = 0


def failing(req_id, logits, token_ids, stream_ptr):
    raise KeyError("on purpose")


def spoiling(input_ids, scores):
    return scores * math.nan


def masking(input_ids, scores):
    scores.fill_(-math.inf)
