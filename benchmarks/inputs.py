"""The input files that several jobs share."""

from benchmarks.harness import Input

PAIRS = Input("pairs", "sentence pairs: UTF-8, a pair a line, split by a tab", text=True)
OTHER_PAIRS = Input("other-pairs", "7 MB or more of sentence pairs in other languages", text=True)
DOCUMENTS = Input("documents", 'long documents: JSON lines with a "text" field', text=True)
CODE = Input("code", "source code as JSON lines, made by benchmarks.source_corpus", text=True)
CHAT_TOKENIZER = Input("chat-tokenizer", "the tokenizer.json in a saved chat model's folder")
SPM_MODEL = Input("spm-model", "a SentencePiece model that has an EOS piece")
SPM_JSON = Input("spm-json", "the tokenizer.json that Hugging Face has for the SentencePiece model")
WPM_VOCAB = Input("wpm-vocab", "a Lingvo wordpiece vocabulary, such as wpm-ende.voc")
