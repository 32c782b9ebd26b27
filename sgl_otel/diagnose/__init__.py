"""Names the stage at which a request went wrong, from its record alone.

`record` is what a server keeps, and `storage` its form in spans. `stages/` has a check for each
stage. `served` runs the cheap ones inside a server, and `why` runs them all for the command.
"""
