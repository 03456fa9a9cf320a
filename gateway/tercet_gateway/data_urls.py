"""Data URLs, as the gateway and the Python client read them."""

import binascii

from tercet_common.errors import InvalidRequestError

_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def is_data_url(url: str) -> bool:
    return url.lstrip()[:5].lower() == "data:"


def decode_data_url(url: str) -> bytes:
    header, comma, payload = url.partition(",")
    if not comma or not header.lower().rstrip().endswith("base64"):
        raise InvalidRequestError("a data URL must have the form data:image/png;base64,DATA.")
    text = payload.encode()
    if b"%" in text:
        for byte in b"+/= \r\n":
            text = text.replace(b"%%%02X" % byte, bytes([byte])).replace(b"%%%02x" % byte, bytes([byte]))
    text = text.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except binascii.Error as error:
        raise InvalidRequestError(f"the data URL is not valid base64: {error}.") from None
