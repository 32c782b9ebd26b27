"""Spans and attributes for schema compiles and constrained decoding."""
