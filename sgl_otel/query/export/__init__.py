"""One trace in one file, with its text and dumps. `source` describes the format."""
