"""Tells rounding noise from a fault, for `dump diff`, `dump verify` and `why`.

`taps` applies `rules` to each tap's errors and its `noise`, and `logits` judges distributions.
"""
