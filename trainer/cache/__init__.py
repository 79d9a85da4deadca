"""The cache: the whole contract between preprocessing and training. docs/formats.md describes its files."""
