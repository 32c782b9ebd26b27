"""Chat templates: running one safely, and what it did with a request's messages."""
