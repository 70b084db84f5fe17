"""The agents. Each joins a model for the mean, a covariance for the width, and a rule."""
