"""Parses, analyses and validates against JSON schemas."""
