"""The types and the memory that taps, capture, step and output share."""
