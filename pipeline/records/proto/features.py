"""A reading spec: what each feature of an Example holds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from numbers import Integral
from typing import Any

import numpy as np

from pipeline.columns.values import Kind
from pipeline.engine.checks import whole

# The three lists that a Feature may hold, by field number.
NO_LIST, BYTES_LIST, FLOAT_LIST, INT_LIST = range(4)
LIST_NAMES = ("no", "bytes", "float32", "int64")

_ALIASES = {str: "str", bytes: "bytes", "string": "bytes", int: "int64", float: "float32"}


def _dtype_name(dtype: Any) -> str:
    name = getattr(dtype, "name", dtype)  # NumPy's dtypes and TensorFlow's have one.
    name = _ALIASES.get(name, name)
    if name in ("str", "bytes"):
        return name
    try:
        if name is not None and np.dtype(name).kind in "biuf":
            return np.dtype(name).name
    except TypeError:
        pass
    raise TypeError(f"dtype must be str, bytes, or a type of integer or float, not {dtype!r}")


def list_for(dtype: str) -> int:
    """The list in which values of this type are stored."""
    if dtype in ("str", "bytes"):
        return BYTES_LIST
    return FLOAT_LIST if dtype.startswith("float") else INT_LIST


def _shape(shape: Any) -> tuple[int, ...]:
    sizes = [shape] if isinstance(shape, Integral) else shape
    return tuple(whole("each size in a feature's shape", size) for size in sizes)


@dataclass(frozen=True)
class FixedLenFeature:
    """Exactly as many values as fill `shape`. Without a `default`, the feature must be there.

    `dtype` is `str`, `bytes`, or a type of integer or float.
    """

    shape: Any
    dtype: Any
    default: Any = None

    def __post_init__(self) -> None:
        vars(self).update(shape=_shape(self.shape), dtype=_dtype_name(self.dtype))
        if self.default is not None:
            vars(self).update(default=self._flat_default())

    def _flat_default(self) -> tuple[Any, ...]:
        values = np.array(self.default, object).ravel().tolist()
        if len(values) != prod(self.shape):
            raise ValueError(f"the default {self.default!r} does not fill the shape {self.shape}")
        try:
            if list_for(self.dtype) == BYTES_LIST:
                raw = [v.encode() if isinstance(v, str) else b"" + v for v in values]
                return tuple(map(bytes.decode, raw) if self.dtype == "str" else raw)
            if all(np.asarray(value).dtype.kind in "biuf" for value in values):
                cast = np.array(values, self.dtype).tolist()
                if list_for(self.dtype) == FLOAT_LIST or cast == values:
                    return tuple(cast)
        except (TypeError, ValueError, OverflowError):
            pass
        raise TypeError(f"the default {self.default!r} is not of dtype {self.dtype}")


@dataclass(frozen=True)
class VarLenFeature:
    """Any number of values, as a sequence. An absent feature is an empty one."""

    dtype: Any

    def __post_init__(self) -> None:
        vars(self).update(dtype=_dtype_name(self.dtype))


@dataclass(frozen=True)
class FixedLenSequenceFeature:
    """A sequence of steps that each fill `shape`. With `allow_missing`, an absent one is empty."""

    shape: Any
    dtype: Any
    allow_missing: bool = False

    def __post_init__(self) -> None:
        vars(self).update(shape=_shape(self.shape), dtype=_dtype_name(self.dtype))


Feature = FixedLenFeature | VarLenFeature | FixedLenSequenceFeature
Features = Mapping[str, Feature]

_TYPES = {t.__name__: t for t in (FixedLenFeature, VarLenFeature, FixedLenSequenceFeature)}


def checked_features(argument: str, features: Any) -> dict[str, Feature]:
    if not isinstance(features, Mapping):
        example = "{'ids': VarLenFeature('int64'), 'text': FixedLenFeature((), str)}"
        raise TypeError(f"{argument} must be a dict, such as {example}, not {features!r}")
    for name, feature in features.items():
        if not isinstance(name, str) or not isinstance(feature, Feature):
            raise TypeError(
                f"{argument} must map names to pipeline's {', '.join(_TYPES)}, not {name!r} to"
                f" {feature!r}"
            )
    return dict(features)


def column_kind(feature: Feature) -> Kind:
    if not isinstance(feature, FixedLenFeature):
        return "sequence"
    if list_for(feature.dtype) != BYTES_LIST:
        return "fixed"
    return "object" if feature.shape else "text" if feature.dtype == "str" else "bytes"


def features_to_json(features: Features) -> dict[str, dict[str, Any]]:
    described = {}
    for name, feature in features.items():
        fields = {key: value for key, value in vars(feature).items() if value is not None}
        if "default" in fields:
            fields["default"] = repr(fields["default"])  # Only ever compared, never read back.
        described[name] = {"type": type(feature).__name__, **fields}
    return described


def features_from_json(described: Mapping[str, Mapping[str, Any]]) -> dict[str, Feature]:
    return {
        name: _TYPES[fields["type"]](**{k: v for k, v in fields.items() if k != "type"})
        for name, fields in described.items()
    }
