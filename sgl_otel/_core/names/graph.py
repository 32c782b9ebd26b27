"""Spans and attributes of tensor dumps."""

CAPTURE = "graph.capture"
STEP = "graph.step"
SAVE = "graph.save"
FINGERPRINT = "graph.fingerprint"

FINGERPRINT_EVENT = "sgl.fingerprint"
FINGERPRINT_DATA = "sgl.fingerprint.safetensors"

DUMP_URI = "sgl.dump.uri"
DUMP_BYTES = "sgl.dump.bytes"
DUMP_DROPPED = "sgl.dump.dropped"
DUMP_DROPPED_TOTAL = "sgl.dump.dropped_total"
DUMP_UPLOAD_FAILED = "sgl.dump.upload_failed"

MODE = "sgl.graph.mode"
MODE_REPLAY = "replay"
MODE_COMPILED = "compiled"
MODE_EAGER = "eager"

KEY = "sgl.graph.key"
STEP_NUMBER = "sgl.graph.step"
RANK = "sgl.graph.rank"
ROWS = "sgl.graph.rows"
SEGMENTS = "sgl.graph.segments"
ARENA_BYTES = "sgl.graph.arena_bytes"
TAPS = "sgl.graph.taps"
TAPS_SKIPPED = "sgl.graph.taps_skipped"
REQUEST_ID = "sgl.graph.request.id"
REQUEST_ROWS = "sgl.graph.request.rows"
BAD_TAP = "sgl.graph.bad.tap"
BAD_ROW = "sgl.graph.bad.row"
BAD_REQUEST = "sgl.graph.bad.request"
BAD_POSITION = "sgl.graph.bad.position"

# Values of `error.type`.
NON_FINITE = "non_finite"
TAPS_LOST = "taps_lost"
