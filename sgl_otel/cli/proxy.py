"""Record the model calls of any program, by standing at its base URL."""

import asyncio
import importlib.util
import os
import resource
import signal
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from ipaddress import ip_address

from sgl_otel import _setup
from sgl_otel._core.errors import Error, SettingError
from sgl_otel._core.settings import Settings
from sgl_otel.cli.render.terminal import print_notes

DEFAULT_PORT = 4141
_OPEN_FILES = 1 << 16
"""Each stream takes two sockets, and the usual soft limit is 1,024 or less."""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--to", required=True, metavar="URL", help="the model server, such as http://127.0.0.1:8080"
    )
    parser.add_argument(
        "--port",
        type=int,
        default=DEFAULT_PORT,
        metavar="N",
        help="the port to listen on, or 0 for a free one (default %(default)s)",
    )
    parser.add_argument(
        "--host", default="127.0.0.1", help="the address to listen on (default %(default)s)"
    )


def run(args: Namespace) -> int:
    if importlib.util.find_spec("aiohttp") is None:
        raise Error("the proxy needs aiohttp: pip install 'sgl-otel[proxy]'")
    if not 0 <= args.port < 1 << 16:
        raise SettingError(f"--port must be from 0 to 65535, not {args.port}")
    if not args.host:
        raise SettingError("--host must be an address, such as 127.0.0.1 or 0.0.0.0")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = _OPEN_FILES if most == resource.RLIM_INFINITY else most
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))
    try:
        asyncio.run(_serve(args.to, args.host, args.port))
    finally:
        _setup.shutdown()
    return 0


async def _serve(to: str, host: str, port: int) -> None:
    from sgl_otel.integrations.proxy.relay import serving
    from sgl_otel.integrations.proxy.upstream import Upstream

    upstream = Upstream.parse(to)
    is_local = _is_loopback(upstream.origin.host) or upstream.origin.host in (host, "0.0.0.0")
    if is_local and upstream.origin.port == port:
        raise SettingError(f"--to and --port are both port {port}: give the proxy another")
    settings = Settings.load(trace_all=True)
    _setup.start(settings, integrations=False)  # The hook in aiohttp would record each call again.

    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    try:
        async with serving(upstream, host, port) as port:
            address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
            notes = [f"Passing {address} to {upstream}. Press Ctrl-C to stop."]
            if settings.enabled:
                notes.append(f"Calls are recorded in {settings.directory}.")
            else:
                notes.append("Nothing is recorded, since OTEL_SDK_DISABLED is set.")
            if not _is_loopback(host):
                notes.append(f"Whoever can reach this port can reach {upstream}.")
            print_notes(notes)
            await stopped.wait()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise SettingError(f"cannot listen on {host} port {port}: {reason}") from None


def _is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return ip_address(host or "").is_loopback
    return host == "localhost"
