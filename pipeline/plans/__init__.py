"""Plans: where each example goes, worked out from lengths alone."""
