"""The parts by which a network learns. Each is a class whose fields are its tuned numbers, with a small state."""
