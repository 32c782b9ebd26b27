"""The HTTP protocols of model servers: from bytes to a request and a reply, and back.

Nothing here knows of spans or hooks. `request_at` recognizes a call, a `Decoder` adds its reply up
to one JSON body, `Request.read_reply` says what a body means, and `encode` sends one again.
"""

from sgl_otel.wire.decoder import Decoder
from sgl_otel.wire.documents import parse_json
from sgl_otel.wire.encoder import encode
from sgl_otel.wire.protocol import ANY_OBJECT, SEVERAL_SCHEMAS, Protocol, Request
from sgl_otel.wire.reply import CUT_REASONS, FILTERED_REASONS, Choice, Failure, Reply
from sgl_otel.wire.routes import PROTOCOLS, may_be_model_url, protocol_at, request_at
from sgl_otel.wire.tools import tool_call_problems

__all__ = [
    "ANY_OBJECT",
    "CUT_REASONS",
    "FILTERED_REASONS",
    "PROTOCOLS",
    "SEVERAL_SCHEMAS",
    "Choice",
    "Decoder",
    "Failure",
    "Protocol",
    "Reply",
    "Request",
    "encode",
    "may_be_model_url",
    "parse_json",
    "protocol_at",
    "request_at",
    "tool_call_problems",
]
