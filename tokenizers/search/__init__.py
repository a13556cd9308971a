"""The algorithms that cut a word into pieces."""
