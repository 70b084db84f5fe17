"""Drives an agent through an environment."""
