"""Pickling what passes between processes: the user's function, its results and its errors."""

import io
import os
import pickle
import random
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial
from types import ModuleType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import cloudpickle
import numpy as np

from pipeline.snapshot.fingerprint.code import origin_of

_MEMOISED = type(cache(len))
_registering = threading.Lock()  # cloudpickle has one list of modules for the whole process.

# A class that came back by value would overwrite the methods of the user's own, so it comes back
# as its id. The first table is the parent's, and the second the worker's.
_sent_classes: WeakValueDictionary[int, type] = WeakValueDictionary()
_ids_in_parent: dict[type, int] = {}


# The function.


def pickled_call(stage: str, call: Any, function: Any) -> bytes:
    """`call` and `function`, with the values that the user's global variables have now.

    A worker that imported the user's modules afresh would miss what the program has set in them,
    such as `config.limit = arguments.limit`. So they are imported only if they cannot be pickled.
    """
    with suppress(Exception), _by_value(_modules_beside(function)):
        return _pickled_code(call, function)
    try:
        return _pickled_code(call, function)
    except Exception as error:
        raise TypeError(
            f"{stage}: processes= has to pickle the function and all that it refers to, and cannot"
            f" ({error}). Create such objects inside the function, or use threads="
        ) from error


def _modules_beside(function: Any) -> list[ModuleType]:
    """The user's loaded modules and packages in the folder that the function's own is in."""
    while isinstance(function, partial):
        function = function.func
    top = str(getattr(function, "__module__", "")).partition(".")[0]
    folder = _folder_of(sys.modules.get(top)) or (os.getcwd() if top == "__main__" else None)
    tops = (module for name, module in list(sys.modules.items()) if "." not in name)
    return [module for module in tops if folder and _folder_of(module) == folder]


def _folder_of(module: Any) -> str | None:
    """The folder from which a module of the user's own was imported."""
    attributes = vars(module) if type(module) is ModuleType else {}
    file = attributes.get("__file__") or next(iter(attributes.get("__path__") or ()), None)
    if not isinstance(file, str) or origin_of(file) != "own" or file.endswith((".so", ".pyd")):
        return None
    return os.path.dirname(os.path.abspath(file).removesuffix(f"{os.sep}__init__.py"))


@contextmanager
def _by_value(modules: list[ModuleType]) -> Iterator[None]:
    with _registering:
        already = cloudpickle.list_registry_pickle_by_value()
        added = {each for each in modules if each.__name__ not in already}
        try:
            for module in added:
                cloudpickle.register_pickle_by_value(module)
            yield
        finally:
            for module in added:
                with suppress(ValueError):
                    cloudpickle.unregister_pickle_by_value(module)


class _CodePickler(cloudpickle.Pickler):
    """Also takes functions under `functools.cache`, which is how a worker loads a model once."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.classes: list[tuple[type, int]] = []

    def reducer_override(self, value: Any) -> Any:
        if type(value) is _MEMOISED:
            top = value.__module__.partition(".")[0]
            if top == "__main__" or top in cloudpickle.list_registry_pickle_by_value():
                return _memoised, (value.__wrapped__, value.cache_parameters())
        # Copies of one random generator would give every worker the same draws.
        if type(value) in (random.Random, np.random.RandomState):
            return type(value), ()
        if type(value) is np.random.Generator:
            return np.random.default_rng, ()
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            _sent_classes[id(value)] = value
            self.classes.append((value, id(value)))
        return reduced


def _memoised(function: Any, options: dict[str, Any]) -> Any:
    return lru_cache(**options)(function)


def _pickled_code(call: Any, function: Any) -> bytes:
    pickler = _CodePickler(file := io.BytesIO())
    pickler.dump((call, function, pickler.classes))  # The list is full by the time of its turn.
    return file.getvalue()


def call_from(pickled: bytes) -> tuple[Any, Any]:
    call, function, classes = pickle.loads(pickled)
    _ids_in_parent.update(classes)
    return call, function


# Its results.


class _ResultPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # NumPy's own way takes several times as long for a short array, and rows have many.
        if type(value) is np.ndarray and value.dtype.kind in "biuf":
            return np.ndarray, (value.shape, value.dtype, bytearray(value.tobytes()))
        if isinstance(value, type) and value in _ids_in_parent:
            return _sent_class, (_ids_in_parent[value],)
        return super().reducer_override(value)


def _sent_class(number: int) -> type:
    return _sent_classes[number]


def pickled_results(results: list[Any]) -> tuple[bytes, Exception | None]:
    """The results up to the first that cannot be pickled, and the error for that one."""
    with suppress(Exception):
        return _pickled(results), None
    for count, result in enumerate(results):
        try:
            _pickled(result)
        except Exception as error:
            cause = f"processes= has to pickle the function's result, and cannot ({error})"
            return _pickled(results[:count]), TypeError(cause)
    return _pickled(results), None


def _pickled(value: Any) -> bytes:
    _ResultPickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


# Its errors.


class Failure(NamedTuple):
    pickled: bytes
    trace: str


class WorkerTraceback(Exception):
    """Shows where in the worker process an error was raised."""


def failure_of(error: Exception) -> Failure:
    """The error in the first form that gives the same message once it is unpickled."""
    trace = "".join(traceback.format_exception(error))
    for form in (error, _Bare(error, vars(error)), _Bare(error, {})):
        with suppress(Exception):
            if str(pickle.loads(cloudpickle.dumps(form))) == str(error):
                return Failure(_pickled(form), trace)
    return Failure(pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}")), trace)


def error_from(failure: Failure) -> Exception:
    error = pickle.loads(failure.pickled)
    error.__cause__ = WorkerTraceback(f"in the worker process:\n{failure.trace}")
    return error


class _Bare:
    """Unpickles as the error, without calling a constructor that may take other arguments."""

    def __init__(self, error: Exception, attributes: dict[str, Any]) -> None:
        self._parts = type(error), error.args, attributes

    def __reduce__(self) -> tuple[Any, ...]:
        return _bare_error, self._parts


def _bare_error(kind: type[Exception], arguments: Any, attributes: dict[str, Any]) -> Exception:
    error = kind.__new__(kind)
    error.args = arguments
    vars(error).update(attributes)
    return error
