"""`Policy`, and the pure functions under it. The modules that read logs need Arrow, so they are imported on use."""
