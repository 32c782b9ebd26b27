"""The writer thread's share of a step: files, uploads and spans."""
