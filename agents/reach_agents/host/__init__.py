"""Serves a folder of skills, each run in a worker process."""
