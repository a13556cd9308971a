"""Stages that group examples into rows and batches."""
