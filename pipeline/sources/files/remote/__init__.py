"""Files on object stores and web servers. It is imported on first use, and needs fsspec."""
