"""Turns a table's columns into fields and rounds, and audits them. It knows nothing of a policy or an agent."""
