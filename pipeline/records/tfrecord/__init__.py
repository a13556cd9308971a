"""The TFRecord container."""
