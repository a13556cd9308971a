"""Files of lines, and plain text."""
