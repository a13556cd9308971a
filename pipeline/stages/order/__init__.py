"""Stages that choose, repeat and reorder rows."""
