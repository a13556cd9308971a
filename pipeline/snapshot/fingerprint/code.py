"""What the fingerprint needs to know about code: whose it is, and what it refers to."""

import dis
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from types import CodeType, FunctionType
from typing import Any, Literal, NamedTuple

from pipeline import errors
from pipeline.snapshot.fingerprint.watched import stamp_of
from pipeline.tokenizers import base

_PACKAGE = __name__.partition(".")[0]
# The last release that changed what some recipe yields. Raising it rebuilds every snapshot.
_LAST_CHANGE_OF_OUTPUT = "0.2.0"
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
# An editable install may keep the tokenizers apart from the rest.
_OUR_FOLDERS = tuple(
    os.path.join(os.path.dirname(module.__file__ or __file__), "") for module in (errors, base)
)
_INSTALLED = frozenset({"site-packages", "dist-packages"})
# Code that uses only these packages, and none of these names, reads nothing from outside.
_SELF_CONTAINED = frozenset(
    "abc bisect builtins collections copy copyreg dataclasses enum functools hashlib heapq html"  # noqa: SIM905
    " itertools json math numpy operator pipeline random re string typing unicodedata zlib".split()
)
# What these give depends on settings of the whole process, such as its locale or time zone.
_WITH_SETTINGS = frozenset(
    {"_locale", "calendar", "csv", "datetime", "decimal", "gettext", "locale", "mimetypes"}
)
_READING_NAMES = ("open", "load", "read", "fromfile", "memmap", "genfromtxt", "Tokenizer")

Origin = Literal["ours", "standard", "installed", "own"]


@lru_cache(4096)
def origin_of(path: str) -> Origin:
    """Whose file this is. NumPy is standard, since it opens its files through Python."""
    parts = path.split(os.sep)
    if path.startswith(_OUR_FOLDERS):
        return "ours"
    if not _INSTALLED.isdisjoint(parts):
        return "standard" if f"-packages{os.sep}numpy{os.sep}" in path else "installed"
    return "standard" if path.startswith((_STANDARD_LIBRARY, "<frozen")) else "own"


@dataclass
class UserCode:
    """The code in a recipe that is not ours."""

    roots: list[Any] = field(default_factory=list)  # The functions and tokenizers that stages call.
    objects: dict[int, CodeType] = field(default_factory=dict)  # By id, to be found on a stack.
    packages: set[str] = field(default_factory=set)  # The installed ones that it refers to.
    memos: list[Any] = field(default_factory=list)  # Its functions under `functools.cache`.

    def __bool__(self) -> bool:
        return bool(self.objects)

    def add(self, code: CodeType) -> None:
        self.objects.update({id(each): each for each in _nested(code)})

    def add_root(self, root: Any) -> None:
        """A root may be a library's function, with none of the user's own code behind it."""
        self.roots.append(root)
        while isinstance(root, partial):
            root = root.func
        root = getattr(root, "__func__", getattr(root, "__wrapped__", root))
        if not isinstance(root, FunctionType) and callable(root):
            root = root.__init__ if isinstance(root, type) else type(root).__call__  # type: ignore[misc]
        if isinstance(root, FunctionType) and origin_of(root.__code__.co_filename) != "ours":
            self.add(root.__code__)

    def forget_results(self) -> None:
        """A memoised function must read its file again, or nobody would know that it had."""
        for memo in self.memos:
            memo.cache_clear()

    @property
    def libraries(self) -> set[str]:
        return self.packages - sys.stdlib_module_names - {_PACKAGE, "numpy"}

    @property
    def obeys_settings(self) -> bool:
        return not _WITH_SETTINGS.isdisjoint(self.packages)

    def names(self, *words: str) -> bool:
        """Whether a name in the code holds one of the words."""
        used = {name for code in self.objects.values() for name in code.co_names}
        return any(word in name for name in used for word in words)

    @property
    def is_self_contained(self) -> bool:
        return self.packages <= _SELF_CONTAINED and not self.names(*_READING_NAMES)


def installed_as(module_name: object) -> str | None:
    """The package and version that a module belongs to. None for the user's own code."""
    if not isinstance(module_name, str) or module_name in ("__main__", "__mp_main__"):
        return None
    top = module_name.partition(".")[0]
    module = sys.modules.get(module_name) or sys.modules.get(top)
    if top == _PACKAGE:
        return f"{top} {_LAST_CHANGE_OF_OUTPUT}"
    if module is None:
        from importlib.util import find_spec

        spec = find_spec(top) if top.isidentifier() else None
        places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    else:
        places = [getattr(module, "__file__", None), *vars(module).get("__path__", ())]
    file = next(filter(None, places), None)
    if file and not _INSTALLED.isdisjoint(file.split(os.sep)):
        return f"{top} {_version(top) or stamp_of(file)}"
    if file in (None, "built-in", "frozen"):
        return top if top in sys.stdlib_module_names else None
    if file.startswith(_STANDARD_LIBRARY):
        return top
    # The user's compiled code cannot be looked into, but its file can be watched.
    return f"{top} {stamp_of(file)}" if file.endswith((".so", ".pyd")) else None


@cache
def _version(top: str) -> str:
    if top == "numpy":  # It is in every recipe, and reading metadata takes longer than a pass may.
        return sys.modules[top].__version__
    from importlib import metadata

    try:
        return metadata.version(top)
    except metadata.PackageNotFoundError:
        return " ".join(map(metadata.version, sorted(_distributions().get(top, ()))))


@cache
def _distributions() -> dict[str, list[str]]:
    from importlib import metadata

    return dict(metadata.packages_distributions())


class Import(NamedTuple):
    module: str  # With leading dots if it is relative.
    names: tuple[str, ...]  # What follows `from module import`.


class References(NamedTuple):
    chains: tuple[tuple[str, ...], ...]  # A global, and the attributes taken from it.
    imports: tuple[Import, ...]


@lru_cache(1024)
def references_of(code: CodeType) -> References:
    chains: list[list[str]] = []
    imports = []
    for each in _nested(code):
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        in_chain = False
        for at, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
                chains.append([step.argval])
                in_chain = True
            elif (
                in_chain and step.opname in ("LOAD_ATTR", "LOAD_METHOD") and not step.is_jump_target
            ):
                chains[-1].append(step.argval)
            else:
                in_chain = False
                if step.opname == "IMPORT_NAME":
                    level, names = steps[at - 2].argval, steps[at - 1].argval
                    imports.append(Import("." * level + step.argval, names or ()))
    return References(tuple(dict.fromkeys(map(tuple, chains))), tuple(imports))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def behaviour_of(code: CodeType) -> tuple[object, ...]:
    """All of a code object but where it stands in its file."""
    return (
        code.co_code,
        getattr(code, "co_exceptiontable", b""),
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags),
        " ".join([*code.co_names, "|", *code.co_varnames, "|", *code.co_freevars]).encode(),
        code.co_consts,
    )
