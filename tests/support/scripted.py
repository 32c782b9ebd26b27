"""A loopback model server that replies as a test says: for faults and exact values."""

import json
import threading
import time
from collections import deque
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {"prompt_tokens": 11, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 8}}
META_INFO = {
    "id": "request-1",
    "prompt_tokens": 11,
    "completion_tokens": 3,
    "cached_tokens": 8,
    "finish_reason": {"type": "stop", "matched": "\n"},
}
HANG_UP = object()
"""In a stream: close the connection before the body is whole."""


@dataclass(frozen=True)
class Request:
    path: str
    headers: dict
    body: dict
    data: bytes = b""


@dataclass(frozen=True)
class Failure:
    status: int
    message: str


@dataclass(frozen=True)
class Raw:
    """Any response. Each piece of the body is a chunk of its own."""

    pieces: list
    content_type: str = "text/event-stream"
    status: int = 200
    encoding: str | None = None


class Events(list):
    """A server-sent stream. A float is a pause, and a `threading.Event` is waited for."""


def chat(*messages, finish_reason="stop"):
    messages = [{"content": m} if isinstance(m, str) else m for m in messages]
    choices = [
        {"index": i, "message": {"role": "assistant", **m}, "finish_reason": finish_reason}
        for i, m in enumerate(messages)
    ]
    return {"id": "reply-1", "model": "served", "choices": choices, "usage": USAGE}


def completion(*texts):
    choices = [{"index": i, "text": t, "finish_reason": "stop"} for i, t in enumerate(texts)]
    return {"id": "reply-1", "model": "served", "choices": choices, "usage": USAGE}


def delta(content=None, *, index=0, finish_reason=None, **more):
    choice = {"index": index, "delta": {"content": content, **more}, "finish_reason": finish_reason}
    return {"id": "reply-1", "object": "chat.completion.chunk", "choices": [choice]}


def chat_stream(*pieces):
    events = [delta(piece) if isinstance(piece, str) else piece for piece in pieces]
    return Events(
        [*events, delta(finish_reason="stop"), {"model": "served", "choices": [], "usage": USAGE}]
    )


def generated(text):
    return {"text": text, "meta_info": META_INFO}


def sse(events, *, done=True):
    """Events as a stream's bytes. Those with a `type` are named, as Anthropic and OpenAI do."""
    blocks = [
        (f"event: {e['type']}\n" if "type" in e else "") + f"data: {json.dumps(e)}\n\n"
        for e in events
    ]
    return [block.encode() for block in blocks] + [b"data: [DONE]\n\n"] * done


def _default_reply(request):
    streamed = request.body.get("stream")
    if request.path == "/generate":
        return Events([generated(" o"), generated(" ok")]) if streamed else generated(" ok")
    if request.path.endswith("/chat/completions"):
        return chat_stream(" o", "k") if streamed else chat(" ok")
    return Events([completion(" ok")]) if streamed else completion(" ok")


class Server(ThreadingHTTPServer):
    """Answers each POST with the next of `replies`, then with `otherwise(request)`."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.replies = deque()
        self.otherwise = _default_reply
        self.delay = 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def reply(self, *replies):
        self.replies.extend(replies)

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        if "/responses/" in self.path:
            self.do_POST()
        else:
            self._send(200, {"model_path": "scripted-model", "data": []})

    def do_POST(self):
        data = self.rfile.read(int(self.headers["Content-Length"] or 0))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.path, headers, json.loads(data or "{}"), data)
        server = self.server
        server.requests.append(request)
        reply = server.replies.popleft() if server.replies else server.otherwise(request)
        time.sleep(server.delay)
        if isinstance(reply, Failure):
            self._send(reply.status, {"error": {"message": reply.message}})
        elif isinstance(reply, Events):
            self._stream(Raw([*reply, b"data: [DONE]\n\n"]))
        elif isinstance(reply, Raw):
            self._stream(reply)
        else:
            self._send(200, reply)

    def _send(self, status, value):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(body)

    def _stream(self, reply):
        self.send_response(reply.status)
        self.send_header("Content-Type", reply.content_type)
        if reply.encoding:
            self.send_header("Content-Encoding", reply.encoding)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in reply.pieces:
            if event is HANG_UP:
                self.close_connection = True
                return
            if isinstance(event, float):
                time.sleep(event)
            elif isinstance(event, threading.Event):
                event.wait(30)
            else:
                self._chunk(event if isinstance(event, bytes) else sse([event])[0])
        self._chunk(b"")

    def _chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def log_message(self, *arguments):
        pass
