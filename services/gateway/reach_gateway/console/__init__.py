"""The web console: static files that use the HTTP API with the viewer's own token."""

from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import BaseRoute, Route

STATIC = Path(__file__).parent / "static"
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # With Trusted Types and no policy, the browser itself refuses to parse any text as markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cache-Control": "no-cache",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def console_routes() -> list[BaseRoute]:
    files = {
        path.relative_to(STATIC).as_posix(): path
        for path in STATIC.rglob("*")
        if path.suffix in _TYPES
    }

    async def serve(request: Request) -> Response:
        if (path := files.get(request.path_params.get("name", "index.html"))) is None:
            raise HTTPException(404)
        return FileResponse(path, headers=_HEADERS, media_type=_TYPES[path.suffix])

    return [Route("/", serve), Route("/console/{name:path}", serve)]
