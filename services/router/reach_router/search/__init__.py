"""Skill search. The router decides who sees what; a child process indexes and ranks."""
