"""What `configure()` was told: the argument, then the environment, then the default."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from sgl_otel._core import inherited
from sgl_otel._core.endpoint import Endpoint, find_endpoint
from sgl_otel._core.environment import FALSE, TRUE, env, env_flag, env_number
from sgl_otel._core.errors import SettingError
from sgl_otel._core.files import DEFAULT_DIRECTORY
from sgl_otel._core.guard import warn_once

CAPTURE_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
DEFAULT_JOURNAL_MB = 2048


@dataclass(frozen=True)
class Settings:
    directory: Path
    enabled: bool = True
    service_name: str | None = None
    endpoint: Endpoint | None = None
    trace_all: bool = False
    capture_content: bool = True
    redact: Callable[[str], str] | None = None
    is_verbatim: bool = False
    """For a test's own record: calls keep their credentials and vectors, and are not redacted."""
    sends_context: bool = True
    region_hosts: tuple[str, ...] = ()
    """Patterns of the public hosts that may be told a region's name."""
    journal_bytes: int = DEFAULT_JOURNAL_MB << 20

    @property
    def privacy(self) -> inherited.Privacy:
        return inherited.Privacy(self.capture_content, self.redact)

    @classmethod
    def load(
        cls,
        *,
        service_name: str | None = None,
        directory: str | os.PathLike[str] | None = None,
        endpoint: str | None = None,
        enabled: bool | None = None,
        trace_all: bool | None = None,
        capture_content: bool | None = None,
        redact: Callable[[str], str] | None = None,
    ) -> "Settings":
        _check(str, "a string", service_name=service_name, endpoint=endpoint)
        _check(
            bool,
            "True or False",
            enabled=enabled,
            trace_all=trace_all,
            capture_content=capture_content,
        )
        if redact is not None and not callable(redact):
            raise SettingError(f"redact must be a function from text to text, not {redact!r}")
        if enabled is None:
            enabled = not _sdk_disabled()
        if not enabled:
            return cls(Path(directory or env("SGL_OTEL_DIR") or DEFAULT_DIRECTORY), enabled=False)
        return cls(
            directory=data_directory(directory),
            service_name=service_name or env("OTEL_SERVICE_NAME"),
            endpoint=find_endpoint(endpoint),
            trace_all=env_flag("SGL_OTEL_TRACE_ALL") if trace_all is None else trace_all,
            capture_content=captures_content() if capture_content is None else capture_content,
            redact=inherited.parents().redact if redact is None else redact,
            sends_context=(env("OTEL_PROPAGATORS") or "").lower() != "none",
            region_hosts=_region_hosts(),
            journal_bytes=int(env_number("SGL_OTEL_JOURNAL_MB", DEFAULT_JOURNAL_MB) * 2**20),
        )


def data_directory(given: str | os.PathLike[str] | None = None) -> Path:
    """The data folder, made absolute so that a later `chdir` does not move it."""
    if given is not None and not isinstance(given, str | os.PathLike):
        raise SettingError(f"directory must be a path, not {given!r}")
    name = os.fspath(given or env("SGL_OTEL_DIR") or DEFAULT_DIRECTORY)
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if "://" in name or os.path.isfile(path):
        setting = "directory" if given else "SGL_OTEL_DIR"
        raise SettingError(f"{setting}={name!r} is not a local folder: name one, or a new path")
    return path


def _check(kind: type, expected: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None and not isinstance(value, kind):
            raise SettingError(f"{name} must be {expected}, not {value!r}")


def _region_hosts() -> tuple[str, ...]:
    """People paste URLs and ports as well as bare names."""
    entries = (env("SGL_OTEL_REGION_HOSTS") or "").replace(",", " ").split()
    try:
        urls = (urlsplit(entry if "://" in entry else f"//{entry}") for entry in entries)
        return tuple(url.hostname or "" for url in urls)
    except ValueError as error:
        raise SettingError(f"SGL_OTEL_REGION_HOSTS is not a list of host names: {error}") from None


def _sdk_disabled() -> bool:
    try:
        return env_flag("OTEL_SDK_DISABLED")
    except SettingError as error:  # The specification has an unknown value warned of and ignored.
        warn_once("OTEL_SDK_DISABLED", f"tracing stays on, since {error}")
        return False


def captures_content() -> bool:
    value = env(CAPTURE_CONTENT) or "true"
    if value.lower() in FALSE | {"no_content"}:
        return False
    if value.lower() in TRUE | {"span_only", "event_only", "span_and_event"}:
        return inherited.parents().capture_content
    # A typo in a privacy setting must not leave content visible.
    raise SettingError(f"{CAPTURE_CONTENT}={value!r} is not understood: use true or NO_CONTENT")
