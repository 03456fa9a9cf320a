"""Image and video URLs as bytes. The encoder decodes them; here they are only fetched, within limits."""

import asyncio
import errno
import ipaddress
import socket
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

import aiohttp
from aiohttp.abc import AbstractResolver

from tercet_common.errors import InvalidRequestError
from tercet_common.settings import Settings
from tercet_gateway.data_urls import decode_data_url
from tercet_gateway.parsing import refusal
from tercet_gateway.tasks import gather

FETCH_SECONDS = 10
MAX_REDIRECTS = 3
MAX_FETCHES = 256  # At once: a short URL may stand for many bytes, which no router has admitted yet.

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")


def may_fetch(host: str, allowed: Sequence[Network]) -> bool:
    """Whether an IP address is public or allowed. An IPv6 address that wraps an IPv4 one is judged as that."""
    address = ipaddress.ip_address(host)
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(int(address) & 0xFFFFFFFF) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    special = address.is_multicast or address.is_reserved or getattr(address, "is_site_local", False)
    return (address.is_global and not special) or any(address in network for network in allowed)


class _Budget:
    """The bytes that one request's images and videos may still take."""

    def __init__(self, limit: int) -> None:
        self._limit = self._left = limit

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise InvalidRequestError(
                f"the images and videos take more than {self._limit:,} bytes (--max-request-bytes)."
            )


class Images:
    def __init__(self, settings: Settings, resolver: AbstractResolver | None = None) -> None:
        self._settings = settings
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(resolver=resolver, socket_factory=self._open_socket, limit=MAX_FETCHES),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": "tercet", "Accept": "image/*, video/*", "Accept-Encoding": "identity"},
        )

    async def aclose(self) -> None:
        await self._http.close()

    async def load(self, urls: dict[str, str]) -> list[bytes]:
        """The bytes behind each URL, in order. The keys are the request fields that hold them."""
        for kind, limit in (("image", self._settings.max_images), ("video", self._settings.max_videos)):
            if len(fields := [field for field in urls if _kind(field) == kind]) > limit:
                raise refusal(fields[limit], f"a request may have at most {limit} {kind}s (--max-{kind}s).")
        budget = _Budget(self._settings.max_request_bytes)
        return await gather(self._load(field, url.strip(), budget) for field, url in urls.items())

    async def _load(self, field: str, url: str, budget: _Budget) -> bytes:
        try:
            match url[:6].lower().partition(":"):
                case "data", ":", _:
                    budget.spend(len(data := decode_data_url(url)))
                    return data
                case "http" | "https", ":", _:
                    return await self._fetch(url, _kind(field), budget)
                case "file", ":", _:
                    return await asyncio.to_thread(self._read, url, budget)
            raise InvalidRequestError("the URL must start with data:, http:// or https://.")
        except InvalidRequestError as error:
            raise refusal(field, error.message) from None

    def _open_socket(self, target: aiohttp.AddrInfoType) -> socket.socket:
        """Every connection starts here, after any redirect and name lookup, with the address that it will use."""
        family, kind, protocol, _, address = target
        if not may_fetch(str(address[0]), self._settings.image_network):
            raise PermissionError(errno.EACCES, "its address is not public, and --image-network does not allow it")
        return socket.socket(family, kind, protocol)

    async def _fetch(self, url: str, kind: str, budget: _Budget) -> bytes:
        try:
            # aiohttp counts the redirect that it refuses to follow.
            async with asyncio.timeout(FETCH_SECONDS), self._http.get(url, max_redirects=MAX_REDIRECTS + 1) as reply:
                if reply.status != 200:
                    raise InvalidRequestError(f"the {kind}'s server answered with status {reply.status}.")
                chunks = []
                async for chunk in reply.content.iter_any():
                    budget.spend(len(chunk))
                    chunks.append(chunk)
                return b"".join(chunks)
        except TimeoutError:
            cause = f"it took more than {FETCH_SECONDS} seconds"
        except aiohttp.TooManyRedirects:
            cause = f"it was redirected more than {MAX_REDIRECTS} times"
        except aiohttp.ClientConnectorError as error:
            cause = error.strerror or str(error)
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError, ValueError):
            cause = "it, or a redirect, is not a valid http(s) URL"
        except aiohttp.ClientError as error:
            cause = f"the transfer broke off ({type(error).__name__})"
        raise InvalidRequestError(f"the {kind} could not be fetched: {cause}.")

    def _read(self, url: str, budget: _Budget) -> bytes:
        if self._settings.image_folder is None:
            raise InvalidRequestError("local files are not served unless the server has --image-folder.")
        try:
            path = Path(unquote(urlsplit(url).path)).resolve()
            if path.is_relative_to(Path(self._settings.image_folder).resolve()) and path.is_file():
                budget.spend(path.stat().st_size)
                return path.read_bytes()
        except (OSError, ValueError, RuntimeError):
            pass  # One answer for every cause, so that it tells nothing about what lies outside the folder.
        raise InvalidRequestError("there is no such readable file in the server's --image-folder.")


def _kind(field: str) -> str:
    return "video" if field.endswith("video_url") else "image"
