"""Tables of known failures, and matching them against a machine or a log."""
