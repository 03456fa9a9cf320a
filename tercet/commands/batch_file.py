"""Runs a file of OpenAI batch requests. Each result is appended as it comes, so an interruption loses none."""

import asyncio
import codecs
import fcntl
import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal, NotRequired, TypedDict

import aiohttp
import orjson

from tercet.commands.flags import printable
from tercet.progress import progress_bar
from tercet_common.errors import InvalidRequestError, TercetError, UnauthenticatedError, UnavailableError
from tercet_gateway.parsing import Checker, Json, exact_integer, load_object, refusal
from tercet_gateway.rpc import Access, trusting
from tercet_gateway.tasks import gather

RETRY_SECONDS = (0.5, 1, 2, 4, 8, 15, 30)
_RESULT_START = b'{"id":"batch_req_'


class _Line(TypedDict):
    custom_id: str | int
    method: NotRequired[Literal["POST"]]
    url: Literal["/v1/chat/completions", "/v1/completions", "/v1/responses"]
    body: Json


_check = Checker(_Line)


@dataclass
class Tally:
    answered: int = 0
    kept: int = 0
    failed: int = 0


async def run(
    requests: Path, results: Path, url: str, api_key: str | None, tls_ca: Path | None, concurrency: int
) -> Tally:
    with requests.open("rb") as source:
        if not source.seekable():
            raise InvalidRequestError(f"{requests} must be a file, so that the run can be resumed.")
        if source.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            raise InvalidRequestError(f"{requests} is UTF-16. Save it as UTF-8.")
    wanted = [_result_id(line) for _, line in _lines(requests)]
    key = dict(Access(api_key).metadata)
    base = url.rstrip("/").removesuffix("/v1")
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=trusting(tls_ca) if tls_ca else True),
        headers={"Content-Type": "application/json"} | key,
        timeout=aiohttp.ClientTimeout(sock_connect=10),
    ) as http:
        job = _Job(http, base if "://" in base else f"http://{base}")
        await job.check_server()
        with ExitStack() as cleanup:
            output, kept = _resume(results, set(wanted), cleanup)
            with progress_bar(len(wanted)) as advance:
                lines = _lines(requests)

                async def work() -> None:
                    for number, line in lines:
                        if result := await job.answer(number, line, kept):
                            output.write(orjson.dumps(result) + b"\n")
                            output.flush()
                        advance()

                await gather(work() for _ in range(concurrency))
    return job.tally


class _Job:
    def __init__(self, http: aiohttp.ClientSession, base: str) -> None:
        self._http = http
        self._base = base
        self._first_lines: dict[str | int, int] = {}
        self.tally = Tally()

    async def check_server(self) -> None:
        try:
            async with self._http.get(f"{self._base}/v1/models") as reply:
                if reply.status == 401:
                    raise UnauthenticatedError("The server needs its key: give --api-key.")
                reply.raise_for_status()
        except aiohttp.ClientConnectorCertificateError as error:
            cause = str(getattr(error.certificate_error, "verify_message", error)).rstrip(".")
            hint = "Give --tls-ca the server's own certificate, or an authority that has keyUsage=keyCertSign."
            raise UnavailableError(f"The certificate of {self._base} is refused: {cause}. {hint}") from None
        except aiohttp.ClientError as error:
            hint = "Start one with `tercet serve MODEL`, or give its HTTP address with --url."
            raise UnavailableError(f"No server answers at {self._base}. {hint} ({error})") from None

    async def answer(self, number: int, text: bytes, kept: set[str]) -> Json | None:
        """The line's result, or None if the results already have it."""
        result: Json = {"id": _result_id(text), "custom_id": None, "response": None, "error": None}
        try:
            fields = load_object(text)
            result["custom_id"] = fields.get("custom_id")
            line = _check(fields)
            if (first := self._first_lines.setdefault(line["custom_id"], number)) != number:
                raise refusal("custom_id", f"line {first} has the same one.")
            if line["body"].get("stream"):
                raise refusal("body.stream", "a batch cannot be streamed.")
        except InvalidRequestError as error:
            result["error"] = {"code": "invalid_request", "message": error.message, "line": number}
            self._fail(number, error.message)
            return result
        if result["id"] in kept:
            self.tally.kept += 1
            return None
        response = result["response"] = await self._post(line)
        if response["status_code"] == 200:
            self.tally.answered += 1
        else:
            self._fail(number, response["body"].get("error", {}).get("message", f"status {response['status_code']}"))
        return result

    def _fail(self, number: int, message: str) -> None:
        self.tally.failed += 1
        print(f"line {number}: {printable(message)}", file=sys.stderr)

    async def _post(self, line: _Line) -> Json:
        pauses = iter(RETRY_SECONDS)
        while True:
            with suppress(aiohttp.ClientError, json.JSONDecodeError, UnicodeDecodeError):
                async with self._http.post(self._base + line["url"], data=orjson.dumps(line["body"])) as reply:
                    body = json.loads(await reply.read(), parse_int=exact_integer)
                if reply.status == 429:  # The server is working; wait for as long as that takes.
                    await asyncio.sleep(1)
                    continue
                if reply.status != 503:
                    return {"status_code": reply.status, "request_id": reply.headers.get("x-request-id"), "body": body}
            if (pause := next(pauses, None)) is None:
                raise UnavailableError(f"{self._base} has stopped answering. Run the same command again to resume.")
            await asyncio.sleep(pause)


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    with path.open("rb") as source:
        for number, line in enumerate(source, 1):
            if line := line.removeprefix(codecs.BOM_UTF8).strip():
                yield number, line


def _result_id(line: bytes) -> str:
    """A result is kept only for the very request that it answers, whatever its custom_id."""
    return f"batch_req_{hashlib.blake2b(line, digest_size=16).hexdigest()}"


def _resume(path: Path, wanted: set[str], cleanup: ExitStack) -> tuple[BinaryIO, set[str]]:
    """Replaces the results, in one step, with those that succeeded. Returns the open, locked file and their ids."""
    if path.exists() and not path.is_file():
        raise InvalidRequestError(f"{path} must be a file, so that the run can be resumed.")
    kept = set()
    try:
        old = cleanup.enter_context(path.open("a+b"))
        fcntl.flock(old, fcntl.LOCK_EX | fcntl.LOCK_NB)
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix=".tercet-", dir=path.resolve().parent))
        new = cleanup.enter_context(open(Path(folder, "results"), "wb"))  # noqa: SIM115
        fcntl.flock(new, fcntl.LOCK_EX)
        old.seek(0)
        for line in old:
            if result_id := _success(line, path):
                if result_id not in wanted:
                    raise InvalidRequestError(f"{path} has answers to other requests than these. Name a new file.")
                kept.add(result_id)
                new.write(line.rstrip() + b"\n")
        new.flush()
        os.fsync(new.fileno())
        shutil.copymode(path, new.name)
        os.replace(new.name, path.resolve())
        os.rmdir(folder)
    except BlockingIOError:
        raise TercetError(f"Another run is writing {path}.") from None
    except OSError as error:
        raise TercetError(f"Cannot write {path}: {error.strerror}.") from None
    return new, kept


def _success(line: bytes, path: Path) -> str | None:
    """The id of a successful result. None for a failed one, or one that an interruption cut short."""
    if not _RESULT_START.startswith(line.rstrip()[: len(_RESULT_START)]):
        raise InvalidRequestError(f"{path} holds something other than results. Name a new file.")
    with suppress(orjson.JSONDecodeError):
        match orjson.loads(line):
            case {"id": str(result_id), "response": {"status_code": 200}}:
                return result_id
    return None
