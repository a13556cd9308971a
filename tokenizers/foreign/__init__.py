"""The tokenizers of other libraries."""
