"""Which fields of a stage, or of a dataclass that it holds, identify its output."""

from dataclasses import Field, fields
from types import MappingProxyType
from typing import Any

# Field metadata for what cannot change the output, such as a number of threads.
SETTING = MappingProxyType({"setting": True})

# Field metadata for an option that came after a release. At its default, which must give what that
# release gave, it does not count, so that saved state and snapshots stay valid.
ADDED = MappingProxyType({"added": True})


def counted_fields(instance: Any) -> list[Field[Any]]:
    """All fields but the settings, and the added ones that have their default."""
    return [
        field
        for field in fields(instance)
        if not field.metadata.get("setting")
        and not (field.metadata.get("added") and _has_default(instance, field))
    ]


def _has_default(instance: Any, field: Field[Any]) -> bool:
    default = field.default_factory() if callable(field.default_factory) else field.default
    value = getattr(instance, field.name)
    return type(value) is type(default) and bool(value == default)
