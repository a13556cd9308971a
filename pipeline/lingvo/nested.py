"""The container of Lingvo's batches."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

_REMOVED = object()  # A function given to `_rebuilt` returns this to leave a value out.


class NestedMap(dict[str, Any]):
    """A dict whose keys also read as attributes. JAX sees it as a tree, like any dict.

    The methods with capitals are Lingvo's. They go through dicts in the order of their sorted keys,
    and through lists. Anything else, even a tuple, is one value.
    """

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

    def Flatten(self) -> list[Any]:
        """All the values."""
        return [value for _, value in _leaves(self, "")]

    def FlattenItems(self) -> list[tuple[str, Any]]:
        """Each value with its path, such as `src.ids` or `layers[0].weight`."""
        return list(_leaves(self, ""))

    def Transform(self, fn: Callable[[Any], Any]) -> "NestedMap":
        """A copy with `fn(value)` in place of each value."""
        return _rebuilt(self, fn)

    def Filter(self, fn: Callable[[Any], Any]) -> "NestedMap":
        """A copy with only the values for which `fn` is true. Containers that this empties go."""
        kept = _rebuilt(self, lambda value: value if fn(value) else _REMOVED)
        return NestedMap() if kept is _REMOVED else kept

    def Pack(self, lst: Iterable[Any]) -> "NestedMap":
        """A copy with these values, which are in the order of `Flatten`."""
        values, wanted = list(lst), len(self.Flatten())
        if len(values) != wanted:
            raise ValueError(f"Pack needs {wanted} values, one for each field, not {len(values)}")
        following = iter(values)
        return _rebuilt(self, lambda _: next(following))


def _leaves(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(node, dict):
        for key in sorted(node):
            yield from _leaves(node[key], f"{path}.{key}" if path else key)
    elif isinstance(node, list):
        for index, item in enumerate(node):
            yield from _leaves(item, f"{path}[{index}]")
    else:
        yield path, node


def _rebuilt(node: Any, change: Callable[[Any], Any]) -> Any:
    """New containers of the same types, around what `change` makes of each value."""
    if not isinstance(node, dict | list):
        return change(node)
    keys: Any = sorted(node) if isinstance(node, dict) else range(len(node))
    kept = {key: new for key in keys if (new := _rebuilt(node[key], change)) is not _REMOVED}
    if node and not kept:
        return _REMOVED
    if isinstance(node, list):
        return list(kept.values())
    copy = type(node)()
    copy.update(kept)
    return copy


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
