"""Has grammars built in helper processes, and keeps the ones that were used last."""

import hashlib
import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor

from xgrammar import CompiledGrammar, TokenizerInfo

from tercet_common.errors import InternalError, InvalidRequestError
from tercet_common.sandbox import Sandbox
from tercet_common.vocabulary import Vocabulary
from tercet_decode.grammars.builder import describe_tokens, start_helper
from tercet_proto import inference_pb2

MAX_GRAMMAR_BYTES = 1 << 20
CACHE_BYTES = 512 << 20
# Far more than there are cores to spare: slow builds then share the cores with quick ones, and do not queue them.
_HELPERS = 16


class GrammarCompiler:
    def __init__(self, vocabulary: Vocabulary, width: int, timeout: float) -> None:
        """`width` is that of the logits."""
        self._timeout = timeout
        self._sandbox = Sandbox(start_helper, (vocabulary, width), _HELPERS)
        self._threads = ThreadPoolExecutor(_HELPERS, thread_name_prefix="grammar")
        self._tokens = self._threads.submit(self._describe_tokens, vocabulary, width)
        self._lock = threading.Lock()
        self._grammars: OrderedDict[bytes, Future[CompiledGrammar]] = OrderedDict()  # Least recently used first.
        self._sizes: dict[bytes, int] = {}  # Of those that are built.
        self._bytes = 0

    def wait_ready(self) -> None:
        self._tokens.result()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._sandbox.close()
        self._threads.shutdown()

    def compile(self, grammar: inference_pb2.Grammar) -> Future[CompiledGrammar]:
        """Requests with the same grammar share the future, so none may cancel it."""
        source = grammar.SerializeToString()
        field = grammar.WhichOneof("kind") or "grammar"
        if len(source) > MAX_GRAMMAR_BYTES:
            refused: Future[CompiledGrammar] = Future()
            message = f"{field} has {len(source):,} bytes, and the limit is {MAX_GRAMMAR_BYTES:,}."
            refused.set_exception(InvalidRequestError(message, field))
            return refused
        key = hashlib.sha256(source).digest()
        with self._lock:
            if key not in self._grammars:
                self._grammars[key] = self._threads.submit(self._build, key, source, field)
            self._grammars.move_to_end(key)
            return self._grammars[key]

    def _describe_tokens(self, vocabulary: Vocabulary, width: int) -> dict[str, TokenizerInfo]:
        tokens = describe_tokens(vocabulary, width)
        self._sandbox.wait_ready()
        return tokens

    def _build(self, key: bytes, source: bytes, field: str) -> CompiledGrammar:
        try:
            tokens = self._tokens.result()["tagged" if field == "structural_tag" else "plain"]
            compiled = CompiledGrammar.deserialize_json(
                self._sandbox.submit(source, timeout=self._timeout).result(), tokens
            )
        except BaseException as error:
            with self._lock:
                del self._grammars[key]
            if isinstance(error, TimeoutError):
                raise InvalidRequestError(
                    f"{field} took more than {self._timeout:g} s to compile: simplify it, or raise --grammar-timeout.",
                    field,
                ) from None
            if isinstance(error, InternalError) and self._tokens.exception() is None:
                raise InvalidRequestError(f"{field} could not be compiled: {error}.", field) from None
            raise
        self._admit(key, compiled.memory_size_bytes)
        return compiled

    def _admit(self, key: bytes, size: int) -> None:
        with self._lock:
            self._sizes[key] = size
            self._bytes += size
            while self._bytes > CACHE_BYTES:
                oldest = next(key for key in self._grammars if key in self._sizes)
                self._bytes -= self._sizes.pop(oldest)
                del self._grammars[oldest]
