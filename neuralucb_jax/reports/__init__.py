"""Judges a policy on logs, and explains it."""
