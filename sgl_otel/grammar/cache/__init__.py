"""Compiled grammars, in memory and on disk."""
