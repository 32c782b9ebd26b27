"""A module for each API: its requests, its replies, and its streams in both directions."""
