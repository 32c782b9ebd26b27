"""What the plugin of any inference server needs, whichever engine it hooks.

An engine's plugin declares its `hooks`, and `process` applies them. In the API process, `routes`
keeps a request's body and reply, `callers` reads its context, and `request_trace` holds its spans
while the hooks fill in its `outputs`. A thread then checks it (`verdicts`), and makes its `records`
from all that and the `bodies`. In the scheduler, the request's span is the parent of the compile
(`grammars`), the `logprobs` and the steps (`dumping`).
"""
