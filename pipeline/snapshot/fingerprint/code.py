"""What the fingerprint needs to know about code: whose it is, and what it refers to."""

import dis
import os
import sys
from collections.abc import Iterator
from functools import cache, lru_cache
from types import CodeType
from typing import NamedTuple

from pipeline.snapshot.fingerprint.watched import stamp_of

_PACKAGE = __name__.partition(".")[0]
# The last release that changed what some recipe yields. Raising it rebuilds every snapshot.
_LAST_CHANGE_OF_OUTPUT = "0.2.0"
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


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
    if file and {"site-packages", "dist-packages"} & set(file.split(os.sep)):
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
