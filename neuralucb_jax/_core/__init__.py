"""What the other packages build on: settings as pytrees, loops, compilation and constants."""
