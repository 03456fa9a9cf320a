"""The page at `/`. Its files hold no data and so need no key: it asks the API for all that it shows."""

from importlib import resources
from pathlib import PurePath

from starlette.responses import Response
from starlette.routing import Route

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # The browser loads nothing from elsewhere, and refuses to turn any string into markup.
    "content-security-policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def routes() -> list[Route]:
    return [
        Route(
            "/" if file.name == "index.html" else f"/page/{file.name}",
            Response(file.read_bytes(), headers=_HEADERS, media_type=kind),
            methods=["GET"],
        )
        for file in resources.files(__name__).iterdir()
        if (kind := _TYPES.get(PurePath(file.name).suffix))
    ]
