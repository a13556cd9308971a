"""Deciding whether a stored snapshot is still what its recipe gives."""
