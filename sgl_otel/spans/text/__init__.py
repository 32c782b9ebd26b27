"""The path that all recorded text takes: redaction, repair and splitting."""
