import codecs
import contextlib
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tercet.commands import flags
from tercet_common.errors import InvalidRequestError, TercetError

if TYPE_CHECKING:
    from tercet.client import Client


def chat(
    message: Annotated[
        str | None, typer.Argument(help="Piped text goes before it. With neither, hold a conversation.")
    ] = None,
    image: Annotated[
        list[str] | None, typer.Option(help="A file or URL for the first message. May be repeated.")
    ] = None,
    video: Annotated[list[str] | None, typer.Option(help="The same for a video.")] = None,
    beams: Annotated[int | None, typer.Option(help="Search with this many beams.")] = None,
    schema: Annotated[
        str | None, typer.Option(help="A JSON schema for the answer: a file, or the JSON itself.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Default: the rest of the context.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Default: 0, which is greedy.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    low_detail: Annotated[
        bool, typer.Option("--low-detail", help="Look at images in one tile, which is faster.")
    ] = False,
    address: flags.Address = flags.ADDRESS,
    api_key: flags.ApiKey = None,
    tls: flags.Tls = False,
    tls_ca: flags.TlsCa = None,
) -> None:
    """Ask a running server one question, or hold a conversation."""
    from tercet.files import Video

    options = {
        "beams": beams,
        "schema": None if schema is None else _schema(schema),
        "max_tokens": max_tokens,
        "temperature": temperature,
        "seed": seed,
        "detail": "low" if low_detail else None,
    }
    history: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    pictures: list[Any] = [_file("--image", each) for each in image or ()]
    pictures += [Video(_file("--video", each)) for each in video or ()]
    with flags.connect(address, api_key, tls_ca or tls) as client:
        if (piped := _piped()) is not None or message is not None:
            _turn(client, history, [*pictures, "\n\n".join(filter(None, (piped, message)))], options)
            return
        import readline  # noqa: F401  (gives input() editing and history)

        print("Ctrl-C cuts an answer short; Ctrl-D ends the conversation.", file=sys.stderr)
        with contextlib.suppress(EOFError):
            while True:
                try:
                    line = input("> ").strip()
                except UnicodeDecodeError as error:
                    print(f"That line is not {error.encoding.upper()}. Check the terminal's encoding.", file=sys.stderr)
                    continue
                if not line:
                    continue
                try:
                    history += _turn(client, history, [*pictures, line], options)
                    pictures = []
                except TercetError as error:
                    print(flags.printable(str(error)), file=sys.stderr)
                except KeyboardInterrupt:
                    print()


def _piped() -> str | None:
    """The text on standard input, unless that is a terminal."""
    if sys.stdin is None:
        return ""
    if sys.stdin.isatty():
        return None
    data = sys.stdin.buffer.read()
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else sys.stdin.encoding
    try:
        return data.decode(encoding).removeprefix("\ufeff").rstrip()
    except UnicodeDecodeError as error:
        fix = "Convert it with iconv; give a picture with --image."
        raise InvalidRequestError(f"Standard input is not {encoding.upper()} at byte {error.start}. {fix}") from None


def _turn(client: "Client", history: list[Any], content: list[Any], options: dict[str, Any]) -> list[Any]:
    """Prints the answer, with any reasoning on stderr. Returns the two new messages."""
    question, answer, cut_off = {"role": "user", "content": content}, "", False
    with contextlib.closing(client.chat_stream([*history, question], **options)) as pieces:
        for choice in (choice for piece in pieces for choice in piece.choices):
            typer.secho(flags.printable(choice.reasoning), nl=False, err=True, dim=True)
            print(flags.printable(choice.text) if sys.stdout.isatty() else choice.text, end="", flush=True)
            answer += choice.text
            cut_off = choice.finish_reason == "length"
    print()
    if cut_off:
        print("(The answer reached the token limit.)", file=sys.stderr)
    return [question, {"role": "assistant", "content": answer}]


def _file(flag: str, source: str) -> bytes:
    from tercet.files import file_bytes

    try:
        return file_bytes(source, flag)
    except (OSError, ValueError) as error:
        raise InvalidRequestError(f"{flag} {source}: {error}") from None


def _schema(source: str) -> Any:
    try:
        return json.loads(source if source.lstrip().startswith("{") else Path(source).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise InvalidRequestError(f"--schema needs JSON, or a file of it: {error}") from None
