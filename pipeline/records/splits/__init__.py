"""tensor2tensor's dataset splits, of examples and of video."""
