"""Batching, channels, errors and limits, shared by clients and services."""
