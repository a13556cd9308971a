"""A digest of everything that decides a recipe's output.

It errs towards a needless rebuild. Whatever it cannot see into is listed, never passed over.
"""

from __future__ import annotations

import copyreg
import importlib
import inspect
import os
import sys
from collections.abc import Mapping
from dataclasses import fields
from functools import cached_property
from pathlib import PurePath
from types import (
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from pipeline.columns import Ragged
from pipeline.engine.fields import counted_fields
from pipeline.engine.stage import Stage
from pipeline.snapshot.fingerprint.code import Import, UserCode, installed_as, references_of
from pipeline.snapshot.fingerprint.tags import is_ours, name_of, what_counts
from pipeline.snapshot.fingerprint.values import ValueDigest
from pipeline.sources.files.finding import File, Files
from pipeline.sources.files.paths import address_of
from pipeline.tokenizers.base import Tokenizer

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


class Fingerprint(ValueDigest):
    """Takes in stages, functions and objects, and all that they refer to."""

    def __init__(self) -> None:
        super().__init__()
        self.files: list[File] = []
        self.stages: list[Stage] = []
        self.tokenizers: list[Any] = []  # Ours, and those of `transformers`.
        self.code = UserCode()
        self.strings: set[str] = set()  # In the user's code. They may name files or variables.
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

    def add_root(self, root: Any, label: str | None = None) -> None:
        """Takes in a function or a tokenizer of the user's, which a stage calls."""
        self.code.add_root(root)
        in_code, self._in_code = self._in_code, True
        self.add(root, label)
        self._in_code = in_code

    def _package_of(self, module_name: Any) -> str | None:
        if (package := installed_as(module_name)) and self._in_code:
            self.code.packages.add(module_name.partition(".")[0])
        return package

    def _add_plain(self, values: Any) -> None:
        super()._add_plain(values)
        if self._in_code and (len(values) <= _MOST_STRINGS or os.path.exists(str(values[0]))):
            self.strings.update(v for v in values if type(v) is str and len(v) <= _LONGEST_NAME)

    def _add_object(self, value: Any, kind: type) -> None:
        if isinstance(value, Ragged):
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
        elif isinstance(value, Tokenizer):
            self._add_tokenizer(value)
        else:
            if hasattr(kind, "backend_tokenizer"):
                self.tokenizers.append(value)
            self._add_instance(value)

    # Recipes.

    def _add_tokenizer(self, tokenizer: Tokenizer) -> None:
        self.tokenizers.append(tokenizer)
        module = type(tokenizer).__module__
        if not is_ours(module):
            self.code.add_root(tokenizer)
            self.code.add_root(tokenizer._encode)
        if not installed_as(module):
            self._add_instance(tokenizer)
            return
        self._note(tokenizer.identity(), tokenizer.append_eos, tokenizer.pad_to_max_length)
        self._add((tokenizer.pad_id, tokenizer.bos_id, tokenizer.eos_id, tokenizer.function))
        if tokenizer.revision:
            self._note(tokenizer.revision)

    def _add_files(self, files: Files) -> None:
        self.files += files
        self._note("files", *((address_of(file.path), file.size, file.stamp) for file in files))

    def _add_stage(self, stage: Stage) -> None:
        self.stages.append(stage)
        self._add(type(stage))
        self._add_parameters(stage)
        counted = counted_fields(stage)
        ignored = {id(getattr(stage, f.name)) for f in fields(stage) if f not in counted}
        ignored -= {id(getattr(stage, f.name)) for f in counted}
        for function in stage.functions():
            if id(function) not in ignored:
                self.add_root(function, stage.name)
        for field in counted:
            if field.metadata.get("added"):
                self._note(field.name)
            value = getattr(stage, field.name)
            self.add(value, None if isinstance(value, Stage) else stage.name)

    def _add_parameters(self, stage: Stage) -> None:
        self._note(stage.parameters())

    # Code.

    def _add_function(self, function: FunctionType) -> None:
        # `__module__` may have been copied from a wrapped function; the globals are its own.
        scope, label = function.__globals__, function.__qualname__
        package = self._package_of(scope.get("__name__"))
        if package:
            self._note("function", package, *name_of(scope["__name__"], label))
            self._reads_environment |= function is os.getenv
            if _is_importable(function) and self._package_of(function.__module__):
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
            self.code.add(function.__code__)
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
            value, package = getattr(value, name), self._package_of(value.__name__)
        if value is sys.modules:
            self._give_up(f"the use of sys.modules by {label.partition(' > ')[0]}")
        elif package and (inspect.isbuiltin(value) or inspect.ismethod(value)):
            self._note("routine", package)  # Such as `random.random`, whose state is no recipe.
        else:
            self._note(package)
            self.add(value, label)

    def _add_import(self, statement: Import, parent: str | None) -> None:
        top = statement.module.partition(".")[0]
        self._reads_environment |= top == "os"
        if top and (package := self._package_of(top)):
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
        if package := self._package_of(module.__name__):
            self._note("module", package, module.__name__)
            self._reads_environment |= module is os
            return
        for name, value in sorted(vars(module).items()):
            if not name.startswith("__"):
                self._note(name)
                self.add(value, f"{module.__name__}.{name}")

    def _add_class(self, kind: type) -> None:
        package = self._package_of(kind.__module__)
        # A compiled metaclass, such as Cython's, has a descriptor in place of its module's name.
        module, name = name_of(str(kind.__module__), kind.__qualname__)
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
            if hasattr(kind, "__dlpack__") and self._package_of(kind.__module__):  # A tensor.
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
            if is_ours(kind.__module__) and len(reduced) > 2:
                reduced = (reduced[0], *what_counts(value, *reduced[1:3]), *reduced[3:])
            self._add((kind, *reduced[:3], *(list(items or ()) for items in reduced[3:5])))
        elif package := self._package_of(getattr(value, "__module__", None) or kind.__module__):
            self._note("named", package, getattr(value, "__module__", None), reduced)
        elif hasattr(value, "__wrapped__"):
            self.code.memos += [value] * hasattr(value, "cache_clear")
            self._add((kind, value.__wrapped__))
        else:
            self._add((kind, reduced, getattr(value, "__dict__", None)))


def _is_importable(value: Any) -> bool:
    found = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return getattr(found, "__func__", found) is value
