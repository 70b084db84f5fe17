"""Reads the files that users bring. Only `words` and `limits` may be imported before a file is read."""
