"""The commands that explain: `diff`, `prefix`, `stats` and `replay`."""
