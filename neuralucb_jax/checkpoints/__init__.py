"""Saves and loads states: the file format, and its migrations."""
