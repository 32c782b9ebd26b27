"""What the commands work out from records: history, differences, cache misses and totals."""
