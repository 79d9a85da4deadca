"""The built-in families, one short file for each."""
