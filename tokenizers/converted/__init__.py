"""Hugging Face tokenizers that were converted from SentencePiece, such as T5's and Llama 2's."""
