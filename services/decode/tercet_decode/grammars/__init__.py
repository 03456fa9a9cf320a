"""Guided decoding: from a request's grammar to a token mask for each row."""

from tercet_decode.grammars.compiler import GrammarCompiler
from tercet_decode.grammars.matchers import Matchers, fill_masks

__all__ = ["GrammarCompiler", "Matchers", "fill_masks"]
