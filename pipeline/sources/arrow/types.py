"""What kind of column each Arrow type becomes."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from pipeline.columns.values import Kind
from pipeline.errors import DataError

_DATASETS_ARRAY = "datasets.features.features.Array"  # Its Array2D to Array5D.


def import_arrow() -> Any:
    try:
        import pyarrow
    except ImportError:
        raise ImportError("Parquet and Arrow need pyarrow: install the `parquet` extra") from None
    return pyarrow


def path_to(schema: Any, name: str) -> list[str] | None:
    """The column with this name, or else the fields of structs that "translation.en" leads to."""
    if name in schema.names:
        return [name] if schema.names.count(name) == 1 else None
    type = import_arrow().struct(list(schema))
    for key in (path := name.split(".")):
        if not import_arrow().types.is_struct(type) or type.get_field_index(key) < 0:
            return None
        type = type.field(key).type
    return path


def field_at(schema: Any, path: list[str]) -> Any:
    field = schema.field(path[0])
    for key in path[1:]:
        field = field.type.field(key)
    return field


def chosen_names(
    place: str, schemas: Iterable[Any], names: tuple[str, ...] | None, dtypes: Mapping[str, str]
) -> tuple[str, ...]:
    """`names`, or else every column that any of the schemas has."""
    schemas = list(schemas)
    present = list(dict.fromkeys(name for schema in schemas for name in schema.names))
    chosen = names or tuple(present)
    for name in (*chosen, *dtypes):
        if name not in chosen or not any(path_to(schema, name) for schema in schemas):
            choices = present if name in chosen else list(chosen)
            raise DataError(f"{place}: there is not one column {name!r} among {choices}")
    return chosen


def plain_type(field: Any) -> Any:
    """The type of a field's values, whether a dictionary, a view or an extension holds them.

    A tensor becomes nested lists of fixed sizes. JSON stays an extension, since it is not text.
    """
    pa, type = import_arrow(), field.type
    if shape := _tensor_shape(field):
        type = getattr(type, "storage_type", type)
        while hasattr(type, "value_type"):
            type = type.value_type
        for size in reversed(shape):
            type = pa.list_(type, -1 if size is None else size)
        return type
    if is_json(type):
        return type
    type = getattr(type, "storage_type", type)
    if pa.types.is_dictionary(type):
        return plain_type(pa.field("", type.value_type))
    return {"string_view": pa.large_string(), "binary_view": pa.large_binary()}.get(str(type), type)


def _tensor_shape(field: Any) -> list[int | None] | None:
    type, metadata = field.type, field.metadata or {}
    extension = getattr(type, "extension_name", "")
    if extension == "arrow.fixed_shape_tensor":
        return [type.shape[axis] for axis in type.permutation or range(len(type.shape))]
    if extension.startswith(_DATASETS_ARRAY):
        return list(type.shape)
    # Until `datasets` is imported, Arrow leaves its extensions in the field's metadata.
    if metadata.get(b"ARROW:extension:name", b"").startswith(_DATASETS_ARRAY.encode()):
        return json.loads(metadata[b"ARROW:extension:metadata"])[0]
    return None


def is_json(type: Any) -> bool:
    return getattr(type, "extension_name", None) == "arrow.json"


def holds_json(type: Any) -> bool:
    return is_json(type) or any(holds_json(type.field(i).type) for i in range(type.num_fields))


def is_decoded(field: Any) -> bool:
    """Whether the values that are read differ from those stored: tensors and JSON."""
    return holds_json(field.type) or len(_tensor_shape(field) or ()) > 1


def common_type(types: Iterable[Any]) -> Any:
    """The plain type for a column of several files: the first one's, widened for the others."""
    common, *others = types
    for other in others:
        common = widened(common, other) or common
    return common


def widened(one: Any, other: Any) -> Any:
    """The type that holds the values of both, such as int64 for int32 and int64, or None."""
    pa = import_arrow()
    # A writer that has seen only nulls or empty lists gives them the type "null".
    if kind_of_type(one) == kind_of_type(other) or "null" in f"{one}{other}":
        schemas = [pa.schema({"": one}), pa.schema({"": other})]
        with suppress(pa.ArrowException):
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    return None


def _is_dense(type: Any) -> bool:
    """Whether every value is a number, or an array of numbers of one shape."""
    types = import_arrow().types
    if types.is_fixed_size_list(type):
        return _is_dense(type.value_type)
    return types.is_integer(type) or types.is_floating(type) or types.is_boolean(type)


def kind_of_type(type: Any, dtype: str | None = None) -> Kind:
    """`type` is a plain one, and `dtype` is what the user has given for the column, if anything."""
    types = import_arrow().types
    if dtype == "object":
        return "object"
    if types.is_string(type) or types.is_large_string(type):
        return "text"
    if types.is_binary(type) or types.is_large_binary(type):
        return "bytes"
    if (types.is_list(type) or types.is_large_list(type)) and _is_dense(type.value_type):
        return "sequence"
    return "fixed" if _is_dense(type) else "object"


def column_kinds(types: Mapping[str, Any], dtypes: Mapping[str, str]) -> dict[str, Kind]:
    kinds = {name: kind_of_type(type, dtypes.get(name)) for name, type in types.items()}
    for name, dtype in dtypes.items():
        allowed = {"str": ["text"], "object": ["object"]}.get(dtype, ["fixed", "sequence"])
        if kinds[name] not in allowed:
            raise ValueError(
                f"dtypes: column {name!r} holds {types[name]}, which cannot be read as {dtype};"
                " convert it with map()"
            )
    return kinds
