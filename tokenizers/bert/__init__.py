"""BERT's wordpiece tokenizer."""
