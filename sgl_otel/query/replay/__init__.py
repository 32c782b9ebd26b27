"""Sends recorded calls again, to a server that the user names.

`prepared` rebuilds a request and says why it should not be sent, `effects` finds the fields that
make a server do more than answer, and `server` sends.
"""
