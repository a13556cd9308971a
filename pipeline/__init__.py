"""Files in, NumPy batches out."""

from pipeline.columns import Ragged
from pipeline.errors import DataError

__all__ = [
    "DataError",
    "Ragged",
]
