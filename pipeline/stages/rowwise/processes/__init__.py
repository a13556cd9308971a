"""Runs a stage's function in other processes, for `processes=`."""
