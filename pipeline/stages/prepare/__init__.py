"""From a raw corpus to its examples: splitting, deduplicating, joining and taking apart."""
