"""`Policy`, and the pure functions under it. `logs` and the modules that use it import Arrow, so they are loaded late."""
