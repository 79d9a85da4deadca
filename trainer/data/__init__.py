"""From the user's files to pixels and captions."""
