"""Lingvo's tokenizers."""
