"""The container of Lingvo's batches."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any


class NestedMap(dict[str, Any]):
    """A dict whose keys also read as attributes. JAX sees it as a tree, like any dict."""

    __slots__ = ()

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


class _JaxWatcher:
    """Registers `NestedMap` as soon as JAX has been imported, which is never done from here.

    Python tells nobody of an import but its finders, so this is one that finds nothing. JAX loads
    more modules after `jax.tree_util`, and each of those brings a call.
    """

    registered = False

    def find_spec(self, *_: object) -> None:
        trees = sys.modules.get("jax.tree_util")
        if not self.registered and {"DictKey", "register_pytree_with_keys"} <= set(dir(trees)):
            self.registered = True
            _register(trees)


def _register(trees: Any) -> None:
    def flatten(node: NestedMap) -> tuple[list[Any], tuple[str, ...]]:
        names = tuple(sorted(node))
        return [(trees.DictKey(name), node[name]) for name in names], names

    trees.register_pytree_with_keys(
        NestedMap, flatten, lambda names, values: NestedMap(zip(names, values, strict=True))
    )


_watcher = _JaxWatcher()
_watcher.find_spec()
if not _watcher.registered:
    sys.meta_path.insert(0, _watcher)
