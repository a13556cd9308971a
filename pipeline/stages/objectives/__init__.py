"""Stages that turn plain ids into the inputs and targets of a pretraining objective."""
