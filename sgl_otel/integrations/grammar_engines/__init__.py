"""Traces programs that call outlines, xgrammar or llguidance themselves."""
