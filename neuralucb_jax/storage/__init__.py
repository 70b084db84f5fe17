"""Files: checkpoints, and the tables that users bring."""
