"""Builds what one configuration needs: sampler, resource and outbox. This loads the SDK."""

import socket
import threading
import time
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider, sampling

from sgl_otel._core import guard, names
from sgl_otel._core.environment import env
from sgl_otel._core.errors import SettingError
from sgl_otel._core.guard import contained, ignoring, warn_once
from sgl_otel._core.otel_private import export_endpoints
from sgl_otel._core.settings import Settings
from sgl_otel._core.version import __version__
from sgl_otel._setup import ignored
from sgl_otel.exporters.outbox import Outbox
from sgl_otel.journal.records import Origin
from sgl_otel.spans import contexts, runtime
from sgl_otel.spans import provider as providers
from sgl_otel.spans.text import secrets
from sgl_otel.spans.text.cleaning import Cleaner

DEFAULT_SERVICE = "sgl-otel"


class Pipeline:
    def __init__(self, settings: Settings, provider: trace.TracerProvider | None) -> None:
        """Checks every setting, and changes nothing until `open`."""
        self._settings = settings
        self._provider = _choose(provider)
        self._sampler = _sampler() if self._provider is None else None
        self._outboxes = [Outbox(settings, None if self._provider else settings.endpoint)]
        """New spans go to the last. An earlier one is from before a late provider took over."""
        self._lock = threading.RLock()
        self._awaits_provider = self._provider is None

    @property
    def sent(self) -> int:
        return sum(outbox.sent for outbox in self._outboxes)

    def open(self) -> None:
        guard.losses.clear()
        contexts.watch_collector()
        self._outboxes[-1].open()
        self._publish()
        ignored.warn_of_variables(has_provider=self._provider is not None)

    def flush(self, deadline: float) -> int:
        """Returns how many spans are still unsent."""
        if self._provider is not None:
            # In a thread, since the SDK's batch processor does not keep to a timeout.
            name, flush = "sgl-otel-flush", self._provider.force_flush
            flusher = threading.Thread(target=flush, name=name, daemon=True)
            flusher.start()
            flusher.join(deadline - time.monotonic())
        return sum(outbox.flush(deadline) for outbox in self._outboxes)

    def close(self, deadline: float) -> None:
        with self._lock:
            runtime.current, self._awaits_provider = None, False
        for outbox in self._outboxes:
            outbox.close(deadline)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        for outbox in self._outboxes:
            outbox.after_fork()

    @contained
    def _adopt_provider(self) -> None:
        """Hand new spans to a global provider that was installed after `configure()`."""
        with self._lock:
            if not self._awaits_provider:
                return
            self._awaits_provider = False
            provider, endpoint = trace.get_tracer_provider(), self._outboxes[-1].endpoint
            if isinstance(provider, TracerProvider):
                self._provider = provider
                # We go on shipping, unless the receiver would then get each span twice.
                if endpoint and _address(endpoint.url) in map(_address, export_endpoints(provider)):
                    self._outboxes.append(Outbox(self._settings, None))
                    self._outboxes[-1].open()
            elif not isinstance(provider, trace.NoOpTracerProvider):
                kind = type(provider).__name__
                warn_once("provider", f"the global {kind} is not the SDK's, so it gets no spans")
            self._publish()

    def _publish(self) -> None:
        settings, provider = self._settings, self._provider
        resource = (provider.resource if provider else _resource(settings)).attributes
        if settings.redact:
            resource = {**resource, names.REDACT: True}
        secrets.remember_environment()
        runtime.current = runtime.Runtime(
            settings=settings,
            outbox=self._outboxes[-1],
            origin=Origin(providers.clean_resource(resource), names.SCOPE, __version__),
            cleaner=Cleaner(settings.redact),
            sampler=self._sampler,
            provider=provider,
            tracer=providers.join(provider) if provider else None,
            adopt_provider=self._adopt_provider if self._awaits_provider else None,
        )
        service = resource.get(SERVICE_NAME)
        if settings.service_name not in (None, service):
            warn_once(
                "service_name",
                f"the service name {settings.service_name!r} is not used: "
                f"the application's provider names the service {service!r}",
            )


def _address(url: str) -> tuple[str | None, int | None]:
    parts = urlsplit(url if "://" in url else f"//{url}")
    return "localhost" if parts.hostname == "127.0.0.1" else parts.hostname, parts.port


def _choose(given: trace.TracerProvider | None) -> TracerProvider | None:
    provider = given or trace.get_tracer_provider()
    if isinstance(provider, TracerProvider):
        return provider
    if given is not None and given is not trace.get_tracer_provider():
        kind = type(given).__name__
        raise SettingError(f"tracer_provider must be the SDK's TracerProvider, not a {kind}")
    return None


def _resource(settings: Settings) -> Resource:
    resource = Resource.create()
    named = str(resource.attributes.get(SERVICE_NAME, "unknown_service"))
    service = settings.service_name or (
        DEFAULT_SERVICE if named.startswith("unknown_service") else named
    )
    host = Resource({"host.name": socket.gethostname()})
    return host.merge(resource).merge(Resource({SERVICE_NAME: service}))


def _sampler() -> sampling.Sampler | None:
    """None for the default. As the specification says, a bad value is warned of and ignored."""
    name = (env("OTEL_TRACES_SAMPLER") or "parentbased_always_on").lower()
    kind = name.removeprefix("parentbased_")
    if kind == "traceidratio":
        root: sampling.Sampler = _ratio_sampler()
    elif kind in ("always_on", "always_off"):
        root = sampling.ALWAYS_ON if kind == "always_on" else sampling.ALWAYS_OFF
        if env("OTEL_TRACES_SAMPLER_ARG"):
            message = "OTEL_TRACES_SAMPLER_ARG is ignored without a traceidratio sampler"
            warn_once("sampler", f"{message}: set OTEL_TRACES_SAMPLER=parentbased_traceidratio")
    else:
        warn_once(
            "sampler",
            f"OTEL_TRACES_SAMPLER={name!r} is not supported, so every trace is kept: use "
            "always_on, always_off or traceidratio, with or without parentbased_ in front",
        )
        return None
    if name == "parentbased_always_on":
        return None
    return root if name == kind else sampling.ParentBased(root)


def _ratio_sampler() -> sampling.Sampler:
    ratio = env("OTEL_TRACES_SAMPLER_ARG") or "1"
    with ignoring(ValueError):
        return sampling.TraceIdRatioBased(float(ratio))
    warn_once(
        "sampler",
        f"OTEL_TRACES_SAMPLER_ARG={ratio!r} is not a number from 0 to 1, so every trace is kept",
    )
    return sampling.ALWAYS_ON
