"""A whole mesh as child processes on loopback."""
