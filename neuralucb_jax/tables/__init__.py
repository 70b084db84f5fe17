"""Reads users' files. Only `words` and `limits` may be imported at start-up, since the other modules load Arrow."""
