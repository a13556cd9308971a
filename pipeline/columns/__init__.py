"""The column types, and the array primitives that everything else is made of."""

from pipeline.columns.ragged import Bytes, Ragged, Text

__all__ = ["Bytes", "Ragged", "Text"]
