"""Searches Jaeger and Tempo."""
