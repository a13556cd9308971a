"""Special tokens, for libraries that do not say what each is for, though its name does."""

USUAL_NAMES = {
    "pad_id": ("<pad>", "[PAD]", "<|pad|>"),
    "bos_id": ("<s>", "<bos>", "[CLS]", "[BOS]", "<|begin_of_text|>", "<|startoftext|>"),
    "eos_id": ("</s>", "<eos>", "[SEP]", "[EOS]", "<|end_of_text|>", "<|endoftext|>"),
    "unk_id": ("<unk>", "[UNK]"),
}
