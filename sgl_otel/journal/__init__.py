"""The journal: its format, and everything that writes, reads, limits and prunes its files."""
