"""One configuration's journal, sampler and shipper. Importing this loads the SDK."""

import shlex
import socket
import threading
import time
from contextlib import suppress

from opentelemetry import trace
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider, sampling

from sgl_otel._core import guard, names
from sgl_otel._core.environment import env
from sgl_otel._core.errors import SettingError
from sgl_otel._core.files import private_directory
from sgl_otel._core.guard import containing, logger
from sgl_otel._core.settings import Settings
from sgl_otel._core.version import __version__
from sgl_otel._setup.result import FlushResult
from sgl_otel.exporters.journal.encoding import Encoder
from sgl_otel.exporters.journal.losses import Ledger
from sgl_otel.exporters.journal.writer import Journal
from sgl_otel.spans import provider as providers
from sgl_otel.spans import runtime
from sgl_otel.spans.text import values
from sgl_otel.spans.text.content import Redactor

DEFAULT_SERVICE = "sgl-otel"

# Freeing a parent's gRPC channel in a forked child can hang the child.
_inherited: list[object] = []


class Pipeline:
    def __init__(self, settings: Settings, provider: trace.TracerProvider | None) -> None:
        """Checks every setting, and changes nothing until `open`."""
        self._settings = settings
        self._provider = _choose(provider)
        self._endpoint = settings.endpoint if self._provider is None else None
        self._sampler = _sampler() if self._provider is None else None
        self._resource = self._provider.resource if self._provider else _resource(settings)
        label = str(self._endpoint) if self._endpoint else None
        self._journal = Journal(settings.directory, label, settings.journal_bytes)
        self._ledger = Ledger(settings.directory)
        self._shipper = None
        self._needs_shipper = False
        if self._endpoint is not None:
            from sgl_otel.exporters.otlp.shipper import Shipper

            self._shipper = Shipper(settings.directory, self._endpoint)

    def open(self) -> None:
        with suppress(OSError):  # The first span that cannot be written says why.
            private_directory(self._settings.directory)
        guard.losses.clear()
        guard.on_loss = self._ledger.note
        self._publish(providers.join(self._provider) if self._provider else None)
        if self._shipper is not None:
            self._shipper.start()

    def flush(self, deadline: float, pending: int = 0) -> FlushResult:
        with containing("flush"):
            self._after_write()
            if self._shipper is not None:
                pending += self._shipper.flush(deadline)
            elif self._provider is not None:
                # In a thread, since the SDK's batch processor does not keep to a timeout.
                flusher = threading.Thread(target=self._provider.force_flush, daemon=True)
                flusher.start()
                flusher.join(deadline - time.monotonic())
        self._ledger.save()
        sent = self._shipper.sent if self._shipper else 0
        return FlushResult(sent, pending, guard.losses.total())

    def close(self, deadline: float) -> None:
        runtime.current = None
        self._needs_shipper = False
        self._journal.close()
        if self._shipper is not None:
            if pending := self._shipper.flush(deadline):
                command = f"sgl-otel push --source {shlex.quote(str(self._settings.directory))}"
                logger.warning(
                    "sgl_otel: %d spans are pending for %s. `%s` sends them, as does the next run",
                    *(pending, self._endpoint, command),
                )
            self._shipper.stop()
        self._ledger.save()
        guard.on_loss = None

    def after_fork(self) -> None:
        self._journal.after_fork()
        self._ledger.reset()
        _inherited.append(self._shipper)
        self._shipper, self._needs_shipper = None, self._endpoint is not None

    def _after_write(self) -> None:
        """A forked child gets its own shipper only once it has something to send."""
        if self._needs_shipper and self._endpoint is not None:
            from sgl_otel.exporters.otlp.shipper import Shipper

            self._needs_shipper = False
            # gRPC does not survive a fork. The parent's shipper sends this child's spans.
            passive = self._endpoint.protocol == "grpc"
            self._shipper = Shipper(self._settings.directory, self._endpoint, passive=passive)
            self._shipper.start()

    def _publish(self, tracer: trace.Tracer | None) -> None:
        redact = self._settings.redact
        resource = providers.clean_resource(self._resource.attributes)
        runtime.current = runtime.Runtime(
            settings=self._settings,
            journal=self._journal,
            encoder=Encoder(resource, names.SCOPE, __version__),
            redact=Redactor(redact) if redact else values.describe,
            sampler=self._sampler,
            provider=self._provider,
            tracer=tracer,
            after_write=self._after_write,
        )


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
