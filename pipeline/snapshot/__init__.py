"""Snapshots: a dataset's outputs, stored once and read at memory speed."""
