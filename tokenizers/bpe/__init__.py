"""Byte-level BPE in NumPy, with the ids of Hugging Face's and tiktoken's tokenizers."""
