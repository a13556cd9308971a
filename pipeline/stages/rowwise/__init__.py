"""Stages that treat each row on its own."""
