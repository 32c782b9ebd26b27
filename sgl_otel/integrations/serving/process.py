"""The plugin's settings and state in one of the server's processes."""

import multiprocessing
import pkgutil
from dataclasses import dataclass, replace

from sgl_otel._core.environment import env, env_flag
from sgl_otel._core.errors import Error
from sgl_otel._core.guard import contained, warn_once
from sgl_otel._core.otel_private import has_tracer_provider
from sgl_otel._core.patcher import Integration, apply, skip
from sgl_otel._core.settings import Settings
from sgl_otel.spans import runtime

_GAVE_UP = "sgl_otel.gave_up"


@dataclass(frozen=True)
class PluginOptions:
    prompts: bool = False
    dumps: bool = False
    modules: tuple[str, ...] = ()

    @classmethod
    def load(cls) -> "PluginOptions":
        patterns = (env("SGLANG_GRAPH_DEBUG_MODULES") or "").split(",")
        return cls(
            prompts=env_flag("SGL_OTEL_SERVER_PROMPTS"),
            dumps=env_flag("SGLANG_GRAPH_DEBUG"),
            modules=tuple(pattern.strip() for pattern in patterns if pattern.strip()),
        )


options = PluginOptions()
_settings: Settings | None = None
"""The settings for `start`. None once it has run."""
_server = ""


def install(server: str, targets: str) -> None:
    """If a variable asks for it, apply the hooks that the function named by `targets` returns.

    A bad setting or a moved hook gets one warning, and the server and its workers run untraced.
    """
    # `multiprocessing` copies this dict to each child, which spares us a write to os.environ.
    inherited = vars(multiprocessing.current_process())["_config"]
    if is_worker() and _GAVE_UP in inherited:
        return
    try:
        if _load_settings(server):
            hooks = Integration(f"{server} server", pkgutil.resolve_name(targets)())
            if not apply(hooks):
                inherited[_GAVE_UP] = True
    except Error as error:
        skip(f"{server} server", str(error))
        inherited[_GAVE_UP] = True


def _load_settings(server: str) -> bool:
    global options, _settings, _server
    if not (env_flag("SGL_OTEL") or env_flag("SGLANG_GRAPH_DEBUG")):
        return False
    settings, options = Settings.load(), PluginOptions.load()
    if options.modules and not options.dumps and not is_worker():
        warn_once(server, "SGLANG_GRAPH_DEBUG_MODULES does nothing without SGLANG_GRAPH_DEBUG=1")
    _settings, _server = settings, server
    return settings.enabled


@contained
def start() -> runtime.Runtime | None:
    """Start tracing at first use: by then the engine's own tracing has set the provider to join.

    If a program that embeds the engine has called `configure()`, its settings are kept.
    """
    global _settings
    wanted, _settings = _settings, None
    if wanted is not None and runtime.current is None:
        from sgl_otel import _setup

        if not (wanted.service_name or has_tracer_provider()):
            wanted = replace(wanted, service_name=_server)
        _setup.start(wanted, integrations=False)
    return runtime.current


def traces_all() -> bool:
    settings = runtime.current.settings if runtime.current else _settings
    return settings is not None and settings.trace_all


def is_worker() -> bool:
    return multiprocessing.parent_process() is not None
