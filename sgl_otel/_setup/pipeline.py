"""Builds what one configuration needs: sampler, resource and outbox. This loads the SDK."""

import socket
import threading
import time

from opentelemetry import trace
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider, sampling

from sgl_otel._core import guard, names
from sgl_otel._core.environment import env
from sgl_otel._core.errors import SettingError
from sgl_otel._core.settings import Settings
from sgl_otel._core.version import __version__
from sgl_otel.exporters.journal.encoding import Encoder
from sgl_otel.exporters.outbox import Outbox
from sgl_otel.spans import contexts, runtime
from sgl_otel.spans import provider as providers
from sgl_otel.spans.text import values
from sgl_otel.spans.text.content import Redactor

DEFAULT_SERVICE = "sgl-otel"


class Pipeline:
    def __init__(self, settings: Settings, provider: trace.TracerProvider | None) -> None:
        """Checks every setting, and changes nothing until `open`."""
        self._settings = settings
        self._provider = _choose(provider)
        self._sampler = _sampler() if self._provider is None else None
        self._resource = self._provider.resource if self._provider else _resource(settings)
        self.outbox = Outbox(settings, None if self._provider else settings.endpoint)

    def open(self) -> None:
        guard.losses.clear()
        contexts.watch_collector()
        self.outbox.open()
        redact = self._settings.redact
        resource = providers.clean_resource(self._resource.attributes)
        runtime.current = runtime.Runtime(
            settings=self._settings,
            outbox=self.outbox,
            encoder=Encoder(resource, names.SCOPE, __version__),
            redact=Redactor(redact) if redact else values.describe,
            sampler=self._sampler,
            provider=self._provider,
            tracer=providers.join(self._provider) if self._provider else None,
        )

    def flush(self, deadline: float) -> int:
        """Returns how many spans are still unsent."""
        if self._provider is not None:
            # In a thread, since the SDK's batch processor does not keep to a timeout.
            flusher = threading.Thread(target=self._provider.force_flush, daemon=True)
            flusher.start()
            flusher.join(deadline - time.monotonic())
        return self.outbox.flush(deadline)

    def close(self, deadline: float) -> None:
        runtime.current = None
        self.outbox.close(deadline)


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
    """The SDK reads these variables too, but keeps every trace if one is mistyped."""
    name = (env("OTEL_TRACES_SAMPLER") or "parentbased_always_on").lower()
    if name == "parentbased_always_on":
        return None
    root = {"always_on": sampling.ALWAYS_ON, "always_off": sampling.ALWAYS_OFF}.get(
        kind := name.removeprefix("parentbased_")
    ) or _ratio_sampler(name, kind)
    return root if name == kind else sampling.ParentBased(root)


def _ratio_sampler(name: str, kind: str) -> sampling.Sampler:
    if kind != "traceidratio":
        raise SettingError(
            f"OTEL_TRACES_SAMPLER={name!r} is not known: use always_on, always_off or "
            "traceidratio, with or without parentbased_ in front"
        )
    ratio = env("OTEL_TRACES_SAMPLER_ARG") or "1"
    try:
        return sampling.TraceIdRatioBased(float(ratio))
    except ValueError:
        raise SettingError(
            f"OTEL_TRACES_SAMPLER_ARG={ratio!r} is not a ratio: use a number from 0 to 1"
        ) from None
