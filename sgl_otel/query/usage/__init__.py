"""Tokens and cost: for each call, and in total."""
