"""The pure functions under `Policy`. The modules that read logs need Arrow, so they are imported on use."""
