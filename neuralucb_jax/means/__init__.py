"""The models of the reward: ridge regressions, and trained networks."""
