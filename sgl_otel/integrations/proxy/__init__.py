"""A reverse proxy that records the model calls of any program. It needs aiohttp."""
