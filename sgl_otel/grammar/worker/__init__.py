"""The subprocess that compiles schemas, and the pool that runs it."""
