"""Under `trace_all`, puts the calls of one incoming ASGI request in a region named for its route.

The hook in uvicorn covers any application, and the one in Starlette covers FastAPI on any server.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from opentelemetry.context import Context

from sgl_otel._core.patcher import Integration, Wrap
from sgl_otel.spans import contexts, runtime
from sgl_otel.spans.base import REGION_KEY
from sgl_otel.spans.regions import LazyRegion

App = Callable[..., Awaitable[None]]
Scope = dict[str, Any]


class _RequestRegion(LazyRegion):
    def __init__(self, scope: Scope, parent: Context) -> None:
        super().__init__(parent)
        self.scope = scope

    def current_name(self) -> str:
        """With no route, the path tells requests apart. It is the user's text, like a prompt."""
        owner = runtime.current
        if _route(self.scope) or owner is None or not owner.settings.capture_content:
            return self.public_name()
        return f"{self.public_name()} {owner.cleaner.text(str(self.scope.get('path')))}"

    def public_name(self) -> str:
        return f"{self.scope.get('method', 'WEBSOCKET')} {_route(self.scope)}".rstrip()


def _route(scope: Scope) -> str:
    """The route's template, such as `/items/{id}`. Empty if the framework gives none."""
    # FastAPI keeps the prefixes of included routers apart from the route.
    route: Any = scope.get("fastapi", {}).get("effective_route_context") or scope.get("route")
    if not (hasattr(route, "endpoint") and getattr(route, "path", None)):
        return ""
    root = scope.get("root_path", "")
    mounts = root.removeprefix(scope.get("app_root_path", root))
    # A mount can have parameters too, and only their values are in the scope.
    if any(f"{{{name}" not in str(route.path) for name in scope.get("path_params") or ()):
        mounts = "/*" if mounts else ""
    return f"{mounts}{route.path}"


async def _serve(app: App, scope: Scope, receive: Any, send: Any, *, is_server: bool) -> None:
    owner, context = runtime.current, contexts.get_current()
    if owner is None or not owner.settings.trace_all or scope.get("type") == "lifespan":
        return await app(scope, receive, send)
    request = LazyRegion.of(context)
    if isinstance(request, _RequestRegion):
        if not (is_server or request.has_ended):
            if scope.get("path") == request.scope.get("path"):
                request.scope = scope  # A middleware may have copied it.
            return await app(scope, receive, send)
        # On a reused connection, a request starts in the context of the one before.
        context = request.outer
    if REGION_KEY in context:
        return await app(scope, receive, send)
    with _RequestRegion(scope, context):
        return await app(scope, receive, send)


async def _call_starlette(original: App, app: Any, scope: Scope, receive: Any, send: Any) -> None:
    await _serve(partial(original, app), scope, receive, send, is_server=False)


def _load_uvicorn(original: Callable[..., None], config: Any) -> None:
    original(config)
    if runtime.current is not None and runtime.current.settings.trace_all:
        config.loaded_app = partial(_serve, config.loaded_app, is_server=True)


STARLETTE = Integration(
    "starlette", [Wrap("starlette.applications", "Starlette.__call__", _call_starlette)]
)
UVICORN = Integration("uvicorn", [Wrap("uvicorn.config", "Config.load", _load_uvicorn)])
