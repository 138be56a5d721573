"""Ready-made agents, built on the SDK."""
