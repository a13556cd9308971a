"""The word cache, which encodes each distinct word once."""
