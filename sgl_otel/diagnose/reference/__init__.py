"""The reference model, which `why` and `dump verify` hold a server against.

`loading` maps a checkpoint's files, and `arithmetic` runs it from there in any precision. `local`
scores recorded tokens with that, `remote` has another server score them, and `verify` records the
full taps. Only `queries` and `remote` work without torch.
"""
