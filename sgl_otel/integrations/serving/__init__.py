"""What the plugin of any inference server needs, whichever engine it hooks.

The API process reads the caller's context (`callers`) and opens a span for the request
(`requests`). In the scheduler, that span is the parent of the compile (`grammars`) and the `steps`.
"""
