"""What transformers answers, in float32 on the CPU, and whether an answer equals it.

    oracle("llama").check(request("Hello", width=4), response.choices)

Sums are ordered differently in Tercet, so two candidates whose scores are within TIE may swap. That is shown, never
assumed: transformers runs again with every score moved by at most TIE / 2 towards the answer, and must then give it.
"""

import collections
import functools
import io
import json
import math
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import transformers as hf
import xgrammar
from PIL import Image

from tercet_proto import inference_pb2 as api
from tests.support.models import model_folder
from tests.support.video_files import video_arguments

TIE = 1e-4
_FILLER = -1e8
_EARLY_STOPPING = {api.Beams.HEURISTIC: False, api.Beams.WHEN_FULL: True, api.Beams.NEVER: "never"}


class Answer(NamedTuple):
    tokens: list[int]
    score: float | None


@functools.cache
def oracle(name):
    """`name` as for `model_folder`."""
    return Oracle(model_folder(name))


class Oracle:
    def __init__(self, folder, dtype=torch.float32):
        config = hf.AutoConfig.from_pretrained(folder)
        sees, self.encodes_text = hasattr(config, "vision_config"), config.is_encoder_decoder
        self.processor = hf.AutoProcessor.from_pretrained(folder) if sees else None
        kind = hf.AutoModelForImageTextToText if sees else hf.AutoModelForCausalLM
        if self.encodes_text:
            kind = hf.AutoModelForSeq2SeqLM
        self._use(hf.AutoTokenizer.from_pretrained(folder), kind.from_pretrained(folder, dtype=dtype))

    def _use(self, tokenizer, model):
        self.tokenizer, self.model = tokenizer, model.eval()
        ends = self.model.generation_config.eos_token_id
        self.eos = sorted({*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id} - {None})
        self.model.generation_config.eos_token_id = None  # each call names its own
        self._answers = {}

    def check(self, request, choices, processors=()):
        """Assert that `choices`, which have `tokens` and for beams a `score`, are transformers' answer.

        `processors` are transformers' logits processors, to stand for those that the request names.
        """
        expected, got = self.generate(request, processors), [list(choice.tokens) for choice in choices]
        if got != [answer.tokens for answer in expected]:
            nudged = self._generate(request, processors, favoured=got, opposed=[answer.tokens for answer in expected])
            assert sorted(got) == sorted(answer.tokens for answer in nudged), (
                f"No near tie explains the difference:\n  got      {got}\n  expected {[a.tokens for a in expected]}"
            )
            expected = [next(answer for answer in nudged if answer.tokens == tokens) for tokens in got]
            for ours, theirs in zip(expected, nudged, strict=True):
                assert ours == theirs or abs(ours.score - theirs.score) <= TIE, f"Out of order: {expected}"
        if expected and expected[0].score is not None:
            ours, theirs = [choice.score for choice in choices], [answer.score for answer in expected]
            assert ours == pytest.approx(theirs, abs=2 * TIE, rel=TIE), f"Wrong scores: {ours}, not {theirs}"

    def generate(self, request, processors=()):
        """The greedy answer `n` times, or the best `n` beams."""
        if processors:
            return self._generate(request, processors)
        key = request.SerializeToString(deterministic=True)
        if key not in self._answers:
            self._answers[key] = self._generate(request)
        return self._answers[key]

    def inputs(self, request):
        """The model's arguments for the request's prompt."""
        if request.HasField("prompt_tokens"):
            return {"input_ids": torch.tensor([request.prompt_tokens.ids])}
        if request.HasField("prompt") or self.encodes_text:
            text = request.prompt or "\n".join(map(self._content, request.chat.messages))
            most = request.truncate_prompt_tokens or None
            assert self.encodes_text or not most, "The oracle cuts only an encoder's input."
            return {"input_ids": torch.tensor([self.tokenizer.encode(text, truncation=bool(most), max_length=most)])}
        messages = [{"role": message.role, "content": self._content(message)} for message in request.chat.messages]
        text = (self.processor or self.tokenizer).apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        parts = [part for message in request.chat.messages for part in message.content]
        images = [Image.open(io.BytesIO(p.image.data)).convert("RGB") for p in parts if p.HasField("image")]
        videos = [p.video.data for p in parts if p.HasField("video")]
        if not images and not videos:
            return {"input_ids": torch.tensor([self.tokenizer.encode(text, add_special_tokens=False)])}
        options = json.loads(request.chat.image_options_json or "{}")
        options = (video_arguments(videos, options) if videos else options) | ({"images": [images]} if images else {})
        return dict(self.processor(text=[text], add_special_tokens=False, return_tensors="pt", **options))

    def logprobs(self, request, tokens):
        """[len(tokens), logits width]: the model's own log-probabilities at each place of this output."""
        inputs = self.inputs(request)

        def force(histories, scores):
            forced = torch.full_like(scores, -math.inf)
            forced[:, tokens[histories.shape[1] - self._start(inputs)]] = 0
            return forced

        output = self._run(
            inputs, num_beams=1, max_new_tokens=len(tokens), logits_processor=[force], output_logits=True
        )
        return torch.cat(output.logits).log_softmax(-1)

    def _start(self, inputs):
        """How many tokens of a history come before the output: the prompt, or a decoder's start token."""
        return 1 if self.encodes_text else inputs["input_ids"].shape[1]

    def _content(self, message):
        if not self.processor:
            return "".join(part.text for part in message.content)
        return [
            {"type": p.WhichOneof("kind")} | ({"text": p.text} if p.HasField("text") else {}) for p in message.content
        ]

    def _run(self, inputs, **options):
        inputs = {"attention_mask": torch.ones_like(inputs["input_ids"])} | inputs
        return self.model.generate(**inputs, do_sample=False, return_dict_in_generate=True, **options)

    def _generate(self, request, processors=(), favoured=(), opposed=()):
        assert not request.sampling.temperature, "The oracle does not sample."
        inputs, n = self.inputs(request), request.n or 1
        start = self._start(inputs)
        width = (request.beams.width or n) if request.HasField("beams") else 1
        ends = sorted({*request.stops.tokens, *([] if request.stops.ignore_eos else self.eos)})
        options = self._options(request, ends)
        processors = [*self._processors(request, start), *processors]
        if favoured:
            processors.append(_Nudge(start, favoured, opposed, accumulates=width > 1))
        options["logits_processor"] = hf.LogitsProcessorList(processors)
        if request.stops.strings:
            options["stopping_criteria"] = hf.StoppingCriteriaList([_StopStrings(self.tokenizer, request, start)])
        if width == 1:
            return [Answer(self._run(inputs, num_beams=1, **options).sequences[0, start:].tolist(), None)] * n

        if request.beams.HasField("length_penalty"):
            options["length_penalty"] = request.beams.length_penalty
        if request.beams.HasField("early_stopping"):
            options["early_stopping"] = _EARLY_STOPPING[request.beams.early_stopping]
        finish = self.model._update_finished_beams
        if request.grammar.WhichOneof("kind"):
            finish = functools.partial(self._finish_each_text_once, finish, ends)
        with mock.patch.object(self.model, "_update_finished_beams", finish):
            output = self._run(inputs, num_beams=width, num_return_sequences=n, output_scores=True, **options)
        lengths = (output.beam_indices >= 0).sum(1).tolist()
        beams = zip(output.sequences.tolist(), lengths, output.sequences_scores.tolist(), strict=True)
        # A filler's -1e9 has been divided by its length's penalty.
        power = options.get("length_penalty", self.model.generation_config.length_penalty or 1)
        return [
            Answer(tokens[start : start + length], score)
            for tokens, length, score in beams
            if length and min(score, score * length**power) > _FILLER
        ]

    def _finish_each_text_once(self, finish, ends, **state):
        """Tercet's one departure from transformers: under a grammar, beams that spell one text take one place."""
        start, length = state["decoder_prompt_len"], state["cur_len"] + 1 - state["decoder_prompt_len"]
        for name in ("is_sent_finished", "beam_scores", "next_token_hits_stopping_criteria"):
            state[name] = state[name].clone()
        finished, ending = state["is_sent_finished"][0], state["next_token_hits_stopping_criteria"][0]
        rivals = []  # score, tokens, the flags that keep it in the running, and its place there
        for row in finished.nonzero().flatten().tolist():
            tokens = state["sequences"][0, row, start:][state["beam_indices"][0, row] >= 0]
            rivals.append((state["beam_scores"][0, row], tokens, finished, row))
        for row in ending[: state["num_beams"]].nonzero().flatten().tolist():
            score = state["topk_log_probs"][0, row] / length ** state["length_penalty"]
            rivals.append((score, state["topk_running_sequences"][0, row, start : start + length], ending, row))
        texts = set()
        for _, tokens, flags, row in sorted(rivals, key=lambda rival: -rival[0]):
            pieces = self.tokenizer.convert_ids_to_tokens([token for token in tokens.tolist() if token not in ends])
            text = "".join(filter(None, pieces))
            flags[row] = text not in texts
            texts.add(text)
        state["beam_scores"][0, ~finished] = -1e9
        return finish(**state)

    def _options(self, request, ends):
        """The controls that transformers has."""
        penalties, width = request.penalties, self.model.config.get_text_config().vocab_size
        options = {
            "max_new_tokens": request.max_tokens,
            "eos_token_id": ends,
            "min_new_tokens": request.stops.min_tokens,
            "repetition_penalty": penalties.repetition,
            "no_repeat_ngram_size": penalties.no_repeat_ngram_size,
            "sequence_bias": {(token,): bias for token, bias in penalties.logit_bias.items()},
            "bad_words_ids": [list(sequence.ids) for sequence in penalties.bad_sequences],
            "suppress_tokens": [*penalties.suppress_tokens, *range(len(self.tokenizer), width)],
        }
        options = {name: value for name, value in options.items() if value}
        # The checkpoint's settings apply, unless the request or its grammar overrides them.
        if request.grammar.WhichOneof("kind"):
            options = {"min_length": 0, "no_repeat_ngram_size": 0, "forced_eos_token_id": None} | options
        if request.stops.HasField("min_tokens"):
            options["min_length"] = 0
        if penalties.HasField("no_repeat_ngram_size"):
            options["no_repeat_ngram_size"] = penalties.no_repeat_ngram_size
        if penalties.HasField("forced_last_token"):
            options["forced_eos_token_id"] = penalties.forced_last_token
        return options

    def _processors(self, request, start):
        """The controls that transformers lacks."""
        penalties = request.penalties
        assert not penalties.bad_words, "Give the oracle bad_sequences."

        def controls(histories, scores):
            scores = scores.clone()
            for row, output in zip(scores, histories[:, start:].tolist(), strict=True):
                for token, count in collections.Counter(output).items():
                    row[token] -= penalties.presence + count * penalties.frequency
                if penalties.allowed_tokens:
                    row[~torch.isin(torch.arange(len(row)), torch.tensor(penalties.allowed_tokens))] = -math.inf
                if penalties.HasField("forced_first_token") and not output:
                    row.fill_(-math.inf)[penalties.forced_first_token] = 0
            return scores

        yield controls
        if request.grammar.WhichOneof("kind"):
            forces_first = self.encodes_text and self.model.generation_config.forced_bos_token_id is not None
            bypassed = forces_first or penalties.HasField("forced_first_token")
            yield _Grammar(self._compile(request.grammar), start + bypassed)

    def _compile(self, grammar):
        width = self.model.config.get_text_config().vocab_size
        assert "ByteLevel" in repr(self.tokenizer.backend_tokenizer.decoder), "xgrammar misreads it. Use a validator."
        info = xgrammar.TokenizerInfo.from_huggingface(self.tokenizer, vocab_size=width, stop_token_ids=self.eos)
        compiler = xgrammar.GrammarCompiler(info, max_threads=1)
        match grammar.WhichOneof("kind"):
            case "regex":
                return compiler.compile_regex(grammar.regex)
            case "ebnf":
                return compiler.compile_grammar(grammar.ebnf)
            case "choice":
                return compiler.compile_grammar("root ::= " + " | ".join(map(json.dumps, grammar.choice.texts)))
        raise NotImplementedError("How much whitespace JSON may have is Tercet's choice. Use a validator.")


class _Grammar:
    """Builds each row's matcher anew from its history, so that it shares no forking logic with Tercet."""

    def __init__(self, compiled, start):
        self.compiled, self.start = compiled, start

    def __call__(self, histories, scores):
        if histories.shape[1] < self.start:
            return scores
        masks = torch.zeros_like(xgrammar.allocate_token_bitmask(*scores.shape))
        for row, output in enumerate(histories[:, self.start :].tolist()):
            matcher = xgrammar.GrammarMatcher(self.compiled)
            alive = all(not matcher.is_terminated() and matcher.accept_token(token) for token in output)
            if alive and not matcher.is_terminated():
                matcher.fill_next_token_bitmask(masks, row)
        tokens = torch.arange(scores.shape[1])
        return scores.masked_fill((masks[:, tokens // 32] >> (tokens % 32)) & 1 == 0, -math.inf)


class _StopStrings(hf.StoppingCriteria):
    """Unlike transformers' own, it looks at the output alone."""

    def __init__(self, tokenizer, request, start):
        self.tokenizer, self.stops, self.start = tokenizer, request.stops, start

    def __call__(self, histories, scores, **_):
        return torch.tensor([self._stops(output) for output in histories[:, self.start :].tolist()])

    def _stops(self, output):
        before, now = (self.tokenizer.decode(part, skip_special_tokens=True) for part in (output[:-1], output))
        return len(output) > self.stops.min_tokens and any(now.count(s) > before.count(s) for s in self.stops.strings)


class _Nudge:
    """Moves the whole score of each beginning of a favoured output up by TIE / 2, and of an opposed one down."""

    def __init__(self, start, favoured, opposed, accumulates):
        self.start, self.accumulates = start, accumulates
        self.shifts = collections.defaultdict(dict)
        for outputs, shift in ((opposed, -TIE / 2), (favoured, TIE / 2)):
            for output in outputs:
                for place, token in enumerate(output):
                    self.shifts[tuple(output[:place])][token] = shift

    def __call__(self, histories, scores):
        scores = scores.clone()
        for row, output in zip(scores, map(tuple, histories[:, self.start :].tolist()), strict=True):
            if self.accumulates and output:
                row -= self.shifts[output[:-1]].get(output[-1], 0)
            for token, shift in self.shifts[output].items():
                row[token] += shift
        return scores
