"""JSON lines, and JSON documents that hold an array of records."""
