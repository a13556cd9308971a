"""Times `pipeline` beside its peers. Run `python -m benchmarks --help`."""
