"""Tells rounding noise from a fault, for `dump diff`, `dump verify` and `why`.

`taps` judges each tap's error in each row against `noise`, and `logits` judges distributions.
"""
