"""The journal: local files that every ended span is appended to."""
