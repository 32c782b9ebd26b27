"""Find the processes that compile grammars."""

from contextlib import suppress

import psutil


def workers(parent=None):
    """The live workers under a process. Any child may end while it is being looked at."""
    found = []
    for child in psutil.Process(parent).children():
        with suppress(psutil.NoSuchProcess):
            if "grammar.worker" in " ".join(child.cmdline()):
                found.append(child)
    return found
