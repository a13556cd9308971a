"""TFRecord files and the protobuf messages in them, without TensorFlow."""
