"""The protobuf messages inside TFRecord files."""
