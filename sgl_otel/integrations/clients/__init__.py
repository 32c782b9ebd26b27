"""Records model calls made over HTTP: a hook for each HTTP library, a reader for each protocol."""
