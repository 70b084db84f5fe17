"""The forms of Z⁻¹, which turn an arm's features into a variance."""
