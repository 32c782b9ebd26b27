"""Searches the local journal."""
