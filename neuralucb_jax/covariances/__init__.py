"""The forms of Z = λI + Σ g gᵀ, which measure the uncertainty as √(gᵀZ⁻¹g)."""
