"""Sends the journal's spans to an OTLP receiver."""
