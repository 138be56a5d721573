"""Checks an agent, in any language, against the contract."""
