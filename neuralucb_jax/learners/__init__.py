"""Learners: each predicts rewards with their uncertainty, learns from them, and knows nothing of the agent."""
