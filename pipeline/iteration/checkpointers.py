"""State in the form that Grain's checkpoint handler for Orbax expects."""

import json
import sys
from collections import OrderedDict
from functools import cache
from typing import Any


class DecodableState(dict[str, Any]):
    """A state's dict. The handler takes the state of any iterator but Grain's own for bytes."""

    def __init__(self, *arguments: Any, **entries: Any) -> None:
        super().__init__(*arguments, **entries)
        if "jax" in sys.modules:
            _register_with_jax()

    def decode(self) -> str:
        return json.dumps(self)

    def __reduce__(self) -> Any:
        # `torch.load` refuses classes that it does not know.
        return OrderedDict(self).__reduce__()


@cache
def _register_with_jax() -> None:
    """JAX would otherwise take a subclass of dict for a single leaf of a tree."""
    from jax import tree_util

    def flatten(state: DecodableState) -> tuple[list[Any], tuple[str, ...]]:
        keys = tuple(sorted(state))
        return [(tree_util.DictKey(key), state[key]) for key in keys], keys

    tree_util.register_pytree_with_keys(
        DecodableState, flatten, lambda keys, values: DecodableState(zip(keys, values, strict=True))
    )
