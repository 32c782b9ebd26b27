"""The calling thread's share of a step."""
