"""Wait for what another thread or process does."""

import time


def eventually(condition, message="it did not happen in 30 s"):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, message
        time.sleep(0.001)
