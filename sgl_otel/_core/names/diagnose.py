"""Attribute names of a served request's record, and of what the server's checks found."""

CAUSE_STAGE = "sgl.cause.stage"
"""On a request's span, only if a check found a fault: the first stage that went wrong."""
CAUSE_KIND = "sgl.cause.kind"
"""A fixed phrase, such as `message missing`. It never quotes the request."""

RECORD = "sgl.server.record"
"""JSON, with no text and no ids of the prompt or the output."""
RECORD_EVENT = "sgl.server.content.record"
"""The content event that holds each of the next three."""
RECORD_TEXT = "sgl.server.record.text"
RECORD_TOKENS = "sgl.server.record.tokens"
RECORD_FILES = "sgl.server.record.files"
