"""What a context is made of, and how it is laid out over the arms."""
