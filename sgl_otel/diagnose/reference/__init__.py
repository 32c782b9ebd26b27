"""The reference model, which `why` and `dump verify` hold a server against.

`loading` maps a checkpoint's files, and `arithmetic` runs it from there in any precision. `local`
scores recorded tokens with that, and `remote` has another server score them.
Only `queries` and `remote` work without torch.
"""
