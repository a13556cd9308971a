"""Block-diagonal attention masks, in which True lets a query (row) see a key (column).

They use nothing but indexing and operators, so they take the arrays of NumPy, PyTorch, JAX or
TensorFlow and can be built on the accelerator. A padding query always sees some key, because a
softmax over none is NaN. A real query never sees padding.
"""

from typing import Any


def self_attention_mask(segment_ids: Any) -> Any:
    """[..., length, length]: each token sees its own example."""
    return segment_ids[..., :, None] == segment_ids[..., None, :]


def causal_mask(segment_ids: Any, segment_pos: Any) -> Any:
    """[..., length, length]: each token sees its own example, up to and including itself."""
    earlier = segment_pos[..., :, None] >= segment_pos[..., None, :]
    return self_attention_mask(segment_ids) & earlier


def cross_attention_mask(query_segment_ids: Any, key_segment_ids: Any) -> Any:
    """[..., queries, keys]: each target token sees the source of its own example."""
    queries = query_segment_ids[..., :, None]
    return (queries == key_segment_ids[..., None, :]) | (queries == 0)
