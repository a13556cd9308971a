"""The container of Lingvo's batches."""

import sys
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any


class NestedMap(dict[str, Any]):
    """A dict whose keys also read as attributes. JAX sees it as a tree, like any dict."""

    __slots__ = ()

    def __init__(self, *items: Any, **named: Any) -> None:
        super().__init__(*items, **named)
        if hasattr(sys.modules.get("jax"), "tree_util"):  # JAX is never imported from here.
            _register_with_jax()

    @classmethod
    def from_flat(cls, flat: Mapping[str, Any]) -> "NestedMap":
        """`{"src.ids": x}` becomes `{"src": {"ids": x}}`, as does that dict itself."""
        nested = cls()
        for path, value in flat.items():
            outer, dot, inner = path.partition(".")
            if not dot:
                nested[path] = cls.from_flat(value) if type(value) is dict else value
            elif outer in nested:
                nested[outer][inner] = value
            else:
                nested[outer] = cls({inner: value})
        return nested

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"there is no field {name!r}; there are {list(self)}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __delattr__(self, name: str) -> None:
        getattr(self, name)
        del self[name]

    def __dir__(self) -> Iterable[str]:
        return [*super().__dir__(), *self]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)

    def copy(self) -> "NestedMap":
        return type(self)(self)


@cache
def _register_with_jax() -> None:
    trees = sys.modules["jax"].tree_util

    def flatten(node: NestedMap) -> tuple[list[Any], tuple[str, ...]]:
        names = tuple(sorted(node))
        return [(trees.DictKey(name), node[name]) for name in names], names

    trees.register_pytree_with_keys(
        NestedMap, flatten, lambda names, values: NestedMap(zip(names, values, strict=True))
    )
