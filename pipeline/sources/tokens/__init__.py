"""Files of token ids: those of Megatron, nanoGPT, llm.c and NumPy."""
