"""Reads JSON schemas, and checks an output against one. It works on the base install."""
