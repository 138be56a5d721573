"""Offers the skills of an A2A agent to the mesh."""
