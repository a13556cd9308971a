"""Dividing a dataset among ranks."""
