"""The commands over `sgl_otel.query`, which read recorded traces."""
