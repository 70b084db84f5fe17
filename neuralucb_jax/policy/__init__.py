"""`Policy`, and the pure functions under it. The modules that read logs import Arrow, so they load late."""
