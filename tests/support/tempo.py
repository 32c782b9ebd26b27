"""A stand-in for Tempo, scripted from its API documentation, with its awkward parts kept.

Search results come in no order and stop at the limit, ids lose their leading zeros, traces use
base64 ids and named enums, and a range over `max_duration` is refused. With `cutoff` the newest
spans are left out of a search, and with `slack` late spans are filed under their arrival.
"""

import ast
import base64
import gzip
import json
import operator
import random
import re
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

TERM = re.compile(r'([\w.]+) (=~|=|>=|<=) ("(?:[^"\\\n]|\\.)*"|\w+)(?: && |$)')
OPERATORS = {
    "=": operator.eq,
    ">=": operator.ge,
    "<=": operator.le,
    "=~": lambda value, pattern: re.fullmatch(pattern, value),
}


class Tempo(ThreadingHTTPServer):
    """`with Tempo() as tempo`: `tempo.url` takes OTLP over HTTP and answers queries."""

    def __init__(self, *, max_attribute_bytes=0, max_duration=168 * 3600, tenant=None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.max_attribute_bytes = max_attribute_bytes
        self.max_duration = max_duration
        self.tenant = tenant
        self.drops_spans = False
        self.partial = False
        self.cutoff = 0
        self.slack = None
        self.arrivals: dict[str, float] = {}
        self.traces: dict[str, list[tuple[dict, dict]]] = defaultdict(list)

    def __enter__(self) -> "Tempo":
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception) -> None:
        self.shutdown()
        self.server_close()

    def store(self, body: bytes) -> None:
        request = MessageToDict(ExportTraceServiceRequest.FromString(body))
        for batch in () if self.drops_spans else request["resourceSpans"]:
            for span in (span for scope in batch["scopeSpans"] for span in scope["spans"]):
                for owner in (span, *span.get("events", ())) if self.max_attribute_bytes else ():
                    for value in (pair["value"] for pair in owner.get("attributes", ())):
                        if "stringValue" in value:
                            kept = value["stringValue"].encode()[: self.max_attribute_bytes]
                            value["stringValue"] = kept.decode(errors="replace")
                trace_id = base64.b64decode(span["traceId"]).hex()
                self.traces[trace_id].append((batch["resource"], span))
                self.arrivals[trace_id] = time.time()

    def answer(self, path: str, query: dict[str, str]) -> tuple[int, object]:
        if path == "/api/echo":
            return 200, "echo\n"
        if path == "/api/search":
            return self._search(query["q"], *(int(query[key]) for key in ("start", "end", "limit")))
        if found := re.fullmatch(r"/api/v2/search/tag/(.+)/values", path):
            spans = (span for trace in self.traces.values() for _, span in trace)
            values = {_field(span, found[1]) for span in spans} - {None}
            return 200, {"tagValues": [{"type": "string", "value": value} for value in values]}
        if found := re.fullmatch(r"/api/v2/traces/([0-9a-f]+)", path):
            batches = [
                {"resource": resource, "scopeSpans": [{"spans": [span]}]}
                for resource, span in self.traces.get(found[1].zfill(32), ())
            ]
            status = {"status": "PARTIAL", "message": "too large"} if self.partial else {}
            return 200, {"trace": {"resourceSpans": batches} if batches else {}, **status}
        return 404, "404 page not found\n"

    def _search(self, query: str, start: int, end: int, limit: int) -> tuple[int, object]:
        body = query.removeprefix("{ ").removesuffix(" }")
        if TERM.sub("", body):
            return 400, f"invalid TraceQL query: parse error in {query}"
        end = min(end, int(time.time()) - self.cutoff) if self.cutoff else end
        if not 0 < start < end:
            return 400, "http parameter start must be before end"
        if end - start > self.max_duration:
            return 400, f"range specified by start and end exceeds {self.max_duration}s"
        terms = [(key, OPERATORS[op], _literal(value)) for key, op, value in TERM.findall(body)]
        hits = []
        for trace_id, trace in list(self.traces.items()):
            if self.slack is not None and end < self.arrivals[trace_id] - self.slack:
                continue
            spans = [span for _, span in trace]
            first = min(int(span["startTimeUnixNano"]) for span in spans)
            last = max(int(span["endTimeUnixNano"]) for span in spans)
            matched = [
                {"startTimeUnixNano": span["startTimeUnixNano"]}
                for span in spans
                if all(test(_field(span, key), value) for key, test, value in terms)
            ]
            if matched and first <= end * 10**9 and last >= start * 10**9:
                hits.append(
                    {
                        "traceID": trace_id.lstrip("0"),
                        "startTimeUnixNano": str(first),
                        "spanSets": [{"spans": matched[:3], "matched": len(matched)}],
                    }
                )
        random.Random(start + end).shuffle(hits)
        return 200, {"traces": hits[:limit], "metrics": {}}


def _literal(text: str) -> object:
    if text.startswith('"'):
        return ast.literal_eval(text)  # Go's escapes are a subset of Python's
    return int(text[:-2]) if text.endswith("ns") else {"true": True}.get(text, text)


def _field(span: dict, key: str) -> object:
    if key == "duration":
        return int(span["endTimeUnixNano"]) - int(span["startTimeUnixNano"])
    if key == "status":
        return span.get("status", {}).get("code", "").removeprefix("STATUS_CODE_").lower()
    if key == "name":
        return span["name"]
    values = (pair["value"] for pair in span["attributes"] if f"span.{pair['key']}" == key)
    return next((item for value in values for item in value.values()), None)


class _Handler(BaseHTTPRequestHandler):
    server: Tempo

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.store(gzip.decompress(body) if self.headers["Content-Encoding"] else body)
        self._reply(200, b"", "application/x-protobuf")

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        if self.headers["X-Scope-OrgID"] != self.server.tenant:
            status, body = 401, "no org id\n"
        else:
            status, body = self.server.answer(url.path, dict(parse_qsl(url.query)))
        if isinstance(body, str):
            self._reply(status, body.encode(), "text/plain")
        else:
            self._reply(status, json.dumps(body).encode(), "application/json")

    def _reply(self, status: int, body: bytes, content_type: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments) -> None:
        pass
