"""Lingvo's `TextPackedInput`, and the parts of it that serve on their own."""
