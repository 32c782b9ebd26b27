"""An OTLP receiver on loopback that can be slow, down, or refuse what it is sent."""

import gzip
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from tests.support.jaeger import free_ports

_GRPC_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    409: grpc.StatusCode.ALREADY_EXISTS,
    412: grpc.StatusCode.FAILED_PRECONDITION,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    501: grpc.StatusCode.UNIMPLEMENTED,
    503: grpc.StatusCode.UNAVAILABLE,
}


@dataclass
class Answer:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    rejected: int = 0


class Receiver:
    """`script(spans, size)` may return an `Answer`, in place of accepting a request."""

    def __init__(
        self,
        protocol="http",
        script=None,
        tls=None,
        port=None,
        keep_alive=False,
        client_authority=None,
    ):
        self.protocol = protocol
        self.script = script or (lambda spans, size: None)
        self.spans, self.sizes, self.headers, self.paths = [], [], [], []
        self._tls = tls
        self._client_authority = client_authority
        self._keep_alive = keep_alive
        self.port = port or free_ports(1)[0]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.environment = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc" if protocol == "grpc" else "http/protobuf",
        }
        self._stop = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()

    def start(self):
        if self._stop is None:
            self._stop = self._serve_grpc() if self.protocol == "grpc" else self._serve_http()

    def stop(self):
        stop, self._stop = self._stop, None
        if stop is not None:
            stop()

    def names(self):
        return sorted({span.span_id: span.name for span in self.spans}.values())

    def _take(self, request, headers):
        groups = [scoped for group in request.resource_spans for scoped in group.scope_spans]
        spans = [span for scoped in groups for span in scoped.spans]
        self.sizes.append(request.ByteSize())
        self.headers.append({name.lower(): value for name, value in headers})
        answer = self.script(spans, request.ByteSize())
        response = messages.ExportTraceServiceResponse()
        if answer is None or answer.rejected:
            answer = answer or Answer()
            self.spans += spans[answer.rejected :]
        if answer.rejected:
            response.partial_success.rejected_spans = answer.rejected
            response.partial_success.error_message = answer.body.decode()
            answer.body = response.SerializeToString()
        return answer, response

    def _serve_grpc(self):
        receiver = self

        class Service(service.TraceServiceServicer):
            def Export(self, request, context):
                answer, response = receiver._take(request, context.invocation_metadata())
                if answer.status != 200:
                    context.set_trailing_metadata(list(answer.headers.items()))
                    context.abort(_GRPC_CODES[answer.status], answer.body.decode())
                return response

        server = grpc.server(ThreadPoolExecutor(4))
        service.add_TraceServiceServicer_to_server(Service(), server)
        address = f"127.0.0.1:{self.port}"
        if self._tls:
            certificate, key = (path.read_bytes() for path in self._tls)
            clients = self._client_authority and self._client_authority.read_bytes()
            credentials = grpc.ssl_server_credentials([(key, certificate)], clients, bool(clients))
            server.add_secure_port(address, credentials)
        else:
            server.add_insecure_port(address)
        server.start()
        return lambda: server.stop(0).wait()

    def _serve_http(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1" if receiver._keep_alive else "HTTP/1.0"

            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if self.headers["Content-Encoding"] == "gzip":
                    body = gzip.decompress(body)
                receiver.paths.append(self.path)
                request = messages.ExportTraceServiceRequest.FromString(body)
                answer, _ = receiver._take(request, self.headers.items())
                self.send_response(answer.status)
                for name, value in {"Content-Length": len(answer.body), **answer.headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(answer.body)

            def log_message(self, *arguments):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        server.handle_error = lambda *request: None  # Senders are killed in mid-request.
        if self._tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*self._tls)
            if self._client_authority:
                context.load_verify_locations(self._client_authority)
                context.verify_mode = ssl.CERT_REQUIRED
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        return lambda: (server.shutdown(), server.server_close())
