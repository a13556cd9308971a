"""A digest of everything that decides a recipe's output.

It errs towards a needless rebuild. Whatever it cannot see into is listed, never passed over.
"""

from __future__ import annotations

import copyreg
import importlib
import inspect
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from functools import cached_property
from pathlib import PurePath
from types import (
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
from xxhash import xxh3_128

from pipeline.columns import Ragged
from pipeline.engine.fields import counted_fields
from pipeline.engine.stage import Stage
from pipeline.snapshot.fingerprint.code import Import, behaviour_of, installed_as, references_of
from pipeline.snapshot.fingerprint.tags import ATTRIBUTES, tag_of
from pipeline.snapshot.format.objects import raw_bytes
from pipeline.sources.files.finding import File, Files
from pipeline.tokenizers.base import Tokenizer

_PLAIN = frozenset({type(None), bool, int, float, complex, str, range, type(...)})
_REACHES_FILES = frozenset({"open", "listdir", "scandir", "walk", "glob", "iglob", "path", "Path"})
_RUNS_UNSEEN_CODE = frozenset({"eval", "exec", "globals", "__import__"})
# Python's own bookkeeping in a class, which changes with the line number or with use.
_NOT_BEHAVIOUR = frozenset(
    "__module__ __dict__ __weakref__ __doc__ __firstlineno__ __slotnames__ __annotations__"  # noqa: SIM905
    " __annotate__ __annotate_func__ __annotations_cache__ __dataclass_fields__"
    " __dataclass_params__ __orig_bases__ __parameters__ __type_params__ _abc_impl".split()
)
_MOST_STRINGS = 64  # A larger collection is taken for data, unless it starts with a path.
_LONGEST_NAME = 1024
_MADE_AT_RUN_TIME = 1 << 9  # Py_TPFLAGS_HEAPTYPE


class Fingerprint:
    """Takes in values, and all that they refer to."""

    def __init__(self) -> None:
        self.files: list[File] = []
        self.opaque: list[str] = []  # What could not be taken in, and where it was met.
        self.strings: set[str] = set()  # In the user's code. They may name files or variables.
        self._hash = xxh3_128(f"{sys.implementation.name} {sys.version_info[:2]}".encode())
        self._seen: dict[int, tuple[int, object]] = {}
        self._trail: list[str] = []
        self._in_code = self._reads_environment = self._reaches_files = False

    def hexdigest(self) -> str:
        digest = self._hash.copy()
        if self._reads_environment:
            used = [(name, os.environ[name]) for name in sorted(self.strings & os.environ.keys())]
            digest.update(ascii(used).encode())
        return digest.hexdigest()

    def possible_paths(self) -> set[str]:
        """Strings that may name what the code reads. In code that reaches for files, a bare
        word may be a folder's name; elsewhere it is likelier a column's."""
        if not self._reaches_files:
            return self.strings
        return {os.path.join(os.curdir, os.path.expanduser(each)) for each in self.strings}

    def add(self, value: Any, label: str | None = None) -> None:
        self._trail.append(label or "")
        try:
            self._add(value)
        except RecursionError:
            if len(self._trail) > 1:
                raise
            self._give_up("something nested too deeply")
        finally:
            self._trail.pop()

    def _note(self, *words: object) -> None:
        self._hash.update(repr(words).encode(errors="backslashreplace"))

    def _give_up(self, what: str) -> None:
        self._note("opaque")
        self.opaque.append(f"{what} (in {' > '.join(filter(None, self._trail))})")

    def _add(self, value: Any) -> None:
        kind = type(value)
        if kind in _PLAIN:
            self._add_plain([value])
        elif kind is bytes:
            self._note("bytes", len(value))
            self._hash.update(value)
        elif kind is tuple:
            self._add_items("tuple", value)
        elif kind is frozenset:
            self._add_set(value)
        elif kind is CodeType:
            self._add(behaviour_of(value))
        elif id(value) in self._seen:
            self._note("again", self._seen[id(value)][0])
        else:
            self._seen[id(value)] = (len(self._seen), value)  # Kept, so that its id stays its own.
            self._add_object(value, kind)

    def _add_object(self, value: Any, kind: type) -> None:
        if kind is list:
            self._add_items("list", value)
        elif kind in (dict, MappingProxyType):
            self._add_items("keys", list(value))
            self._add_items("values", list(value.values()))
        elif kind is set:
            self._add_set(value)
        elif kind in (np.ndarray, np.memmap):
            self._add_array(value)
        elif isinstance(value, Ragged):
            self._add((kind, value.lengths, value.values))
        elif isinstance(value, Files):
            self._add_files(value.refreshed() if self._in_code else value)
        elif isinstance(value, Stage):
            self._add_stage(value)
        elif kind is FunctionType:
            self._add_function(value)
        elif kind is MethodType:
            self._add((value.__func__, value.__self__))
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, ModuleType):
            self._add_module(value)
        elif isinstance(value, Tokenizer) and installed_as(kind.__module__):
            self._note(value.identity(), value.append_eos, value.pad_to_max_length)
            self._add((value.pad_id, value.bos_id, value.eos_id, value.function))
            if value.revision:
                self._note(value.revision)
        else:
            self._add_instance(value)

    # Data.

    def _add_plain(self, values: Any) -> None:
        self._note(*values)
        if self._in_code and (len(values) <= _MOST_STRINGS or os.path.exists(str(values[0]))):
            self.strings.update(v for v in values if type(v) is str and len(v) <= _LONGEST_NAME)

    def _add_items(self, tag: str, items: Any) -> None:
        self._note(tag, len(items))
        if _PLAIN.issuperset(map(type, items)):
            self._add_plain(items)
        else:
            for item in items:
                self._add(item)

    def _add_set(self, items: Iterable[Any]) -> None:
        # Its own order follows PYTHONHASHSEED and addresses.
        plain = _PLAIN.issuperset(map(type, items))
        self._add_items("set", sorted(items, key=repr if plain else self._digest_apart))

    def _digest_apart(self, value: Any) -> str:
        apart = Fingerprint()
        apart._seen = dict(self._seen)
        apart.add(value)
        return apart.hexdigest()

    def _add_array(self, array: np.ndarray) -> None:
        self._note("array", array.dtype, array.shape)
        if array.dtype.hasobject:
            self._add_items("objects", array.reshape(-1).tolist())
        elif array.size:
            rows = np.atleast_1d(array)
            step = max(1, (64 << 20) * len(rows) // max(1, rows.nbytes))  # It may need a copy.
            for start in range(0, len(rows), step):
                self._hash.update(raw_bytes(rows[start : start + step]).data)

    def _add_files(self, files: Files) -> None:
        self.files += files
        self._note("files", *((file.path, file.size, file.stamp) for file in files))

    def _add_stage(self, stage: Stage) -> None:
        self._add(type(stage))
        self._note(stage.parameters())
        in_code, self._in_code = self._in_code, True
        counted = counted_fields(stage)
        ignored = {id(getattr(stage, f.name)) for f in fields(stage) if f not in counted}
        ignored -= {id(getattr(stage, f.name)) for f in counted}
        for function in stage.functions():
            if id(function) not in ignored:
                self.add(function, stage.name)
        self._in_code = in_code
        for field in counted:
            if field.metadata.get("added"):
                self._note(field.name)
            value = getattr(stage, field.name)
            self.add(value, None if isinstance(value, Stage) else stage.name)

    # Code.

    def _add_function(self, function: FunctionType) -> None:
        # `__module__` may have been copied from a wrapped function; the globals are its own.
        scope, label = function.__globals__, function.__qualname__
        package = installed_as(scope.get("__name__"))
        if package:
            self._note("function", package, *_name_of(scope["__name__"], label))
            self._reads_environment |= function is os.getenv
            if _is_importable(function) and installed_as(function.__module__):
                return
        in_code, self._in_code = self._in_code, True
        self._add((function.__defaults__, function.__kwdefaults__ or None, vars(function) or None))
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            try:
                content = cell.cell_contents
            except ValueError:
                content = "an empty cell"
            self.add(content, f"{label} > {name}")
        if not package:
            self._add(function.__code__)
            references = references_of(function.__code__)
            for chain in references.chains:
                self._add_global(scope, chain, f"{label} > {'.'.join(chain)}")
            for each in references.imports:
                self._add_import(each, scope.get("__package__"))
        self._in_code = in_code

    def _add_global(self, scope: Mapping[str, Any], chain: tuple[str, ...], label: str) -> None:
        self._reaches_files |= not _REACHES_FILES.isdisjoint(chain)
        if chain[0] not in scope:
            if chain[0] in _RUNS_UNSEEN_CODE:
                self._give_up(f"the use of {chain[0]}() by {label.partition(' > ')[0]}")
            return
        # Of a module, only the attribute that is used counts.
        value, package = scope[chain[0]], None
        for name in chain[1:]:
            if not isinstance(value, ModuleType) or not hasattr(value, name):
                break
            value, package = getattr(value, name), installed_as(value.__name__)
        if package and (inspect.isbuiltin(value) or inspect.ismethod(value)):
            self._note("routine", package)  # Such as `random.random`, whose state is no recipe.
        else:
            self._note(package)
            self.add(value, label)

    def _add_import(self, statement: Import, parent: str | None) -> None:
        top = statement.module.partition(".")[0]
        self._reads_environment |= top == "os"
        if top and (package := installed_as(top)):
            self._note("import", package)
            return
        try:
            module = importlib.import_module(statement.module, parent)
            for name in statement.names:
                if not hasattr(module, name):
                    importlib.import_module(f"{module.__name__}.{name}")
        except ImportError:
            self._note("no module")
            return
        for name in statement.names:
            self.add(getattr(module, name), f"{module.__name__}.{name}")
        if not statement.names:
            self._add((module, sys.modules[top]))

    def _add_module(self, module: ModuleType) -> None:
        if package := installed_as(module.__name__):
            self._note("module", package, module.__name__)
            self._reads_environment |= module is os
            return
        for name, value in sorted(vars(module).items()):
            if not name.startswith("__"):
                self._note(name)
                self.add(value, f"{module.__name__}.{name}")

    def _add_class(self, kind: type) -> None:
        package = installed_as(kind.__module__)
        module, name = _name_of(kind.__module__, kind.__qualname__)
        self._note("class", package, package and module, name)
        # A class made by `type(...)` inside a library bears that library's name.
        if package and (_is_importable(kind) or not kind.__flags__ & _MADE_AT_RUN_TIME):
            return
        self._add((type(kind), kind.__bases__))
        for name, value in list(vars(kind).items()):
            if name not in _NOT_BEHAVIOUR:
                self._note(name)
                self.add(value, f"{kind.__qualname__}.{name}")

    def _add_instance(self, value: Any) -> None:
        if value is os.environ:
            self._reads_environment = True
        elif any(value is stream for stream in (sys.stdout, sys.stderr)):
            self._note("output")
        elif isinstance(value, PurePath):
            self._add(os.path.join(os.curdir, value))
        elif isinstance(value, property):
            self._add((value.fget, value.fset))
        elif isinstance(value, cached_property):
            self._add(value.func)
        elif isinstance(value, staticmethod | classmethod):
            self._add((type(value), value.__func__))
        elif isinstance(value, MemberDescriptorType | GetSetDescriptorType):
            self._note("slot")
        else:
            self._add_reduced(value)

    def _add_reduced(self, value: Any) -> None:
        """Takes in what pickling would save, and the code of the classes that it names."""
        kind = type(value)
        try:
            if hasattr(kind, "__dlpack__") and installed_as(kind.__module__):  # A tensor.
                reduced: Any = (kind, (np.asarray(getattr(value, "detach", lambda: value)()),))
            elif kind in copyreg.dispatch_table:
                reduced = copyreg.dispatch_table[kind](value)
            else:
                reduced = value.__reduce_ex__(4)
        except RecursionError:
            raise
        except Exception:
            self._give_up(f"a {kind.__qualname__}")
            return
        if not isinstance(reduced, str):
            if _is_ours(kind.__module__) and len(reduced) > 2:
                reduced = (reduced[0], *_what_counts(value, *reduced[1:3]), *reduced[3:])
            self._add((kind, *reduced[:3], *(list(items or ()) for items in reduced[3:5])))
        elif package := installed_as(getattr(value, "__module__", None) or kind.__module__):
            self._note("named", package, getattr(value, "__module__", None), reduced)
        elif hasattr(value, "__wrapped__"):
            self._add((kind, value.__wrapped__))
        else:
            self._add((kind, reduced, getattr(value, "__dict__", None)))


def _is_ours(module: str) -> bool:
    return module.startswith("pipeline.")


def _name_of(module: str, name: str) -> tuple[str, str]:
    return tag_of(name) if _is_ours(module) else (module, name)


def _what_counts(value: Any, arguments: tuple[Any, ...], state: Any) -> tuple[Any, Any]:
    """What pickling would save of one of our objects, less what follows from the rest."""
    kind = type(value)
    listed = ATTRIBUTES.get(tag_of(kind.__qualname__)[1], "").split()
    if listed and isinstance(value, tuple):
        given = kind._field_defaults.items()
        added = [(n, getattr(value, n)) for n, d in given if getattr(value, n) != d]
        first = [getattr(value, name) for name in listed]
        return (kind, *first, *(pair for pair in added if pair[0] not in listed)), None
    if listed or is_dataclass(value):
        names = listed or [field.name for field in counted_fields(value)]
        return arguments, {name: getattr(value, name) for name in names} or None
    if isinstance(state, dict):
        cached = {name for name in state if isinstance(getattr(kind, name, 0), cached_property)}
        state = {name: each for name, each in state.items() if name not in cached} or None
    return arguments, state


def _is_importable(value: Any) -> bool:
    found = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return getattr(found, "__func__", found) is value
