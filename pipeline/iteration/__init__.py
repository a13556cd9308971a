"""Iterating over a recipe, and saving and restoring the place in it."""
