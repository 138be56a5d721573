"""The task store."""
