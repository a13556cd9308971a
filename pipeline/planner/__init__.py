"""Turning the recipe that a user wrote into the stages that run."""
