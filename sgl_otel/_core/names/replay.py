"""The names that `sgl-otel replay` records."""

REGION = "sgl-otel replay"
REPLAY_OF = "sgl.replay.of"
