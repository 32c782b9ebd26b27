"""`dump verify`: holds a server's full taps, and the tokens that it sampled, to the reference."""
