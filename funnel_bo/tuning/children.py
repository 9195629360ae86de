"""Passing the gin bindings to processes that an objective spawns, such as a data loader's workers."""

import importlib
import multiprocessing
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gin

from funnel_bo.tuning import statements


class _Bindings:
    """Unpickling this binds the parent's configuration."""

    def __init__(self, modules: set[str]) -> None:
        self.modules = modules

    def __reduce__(self) -> tuple[Any, ...]:
        modules = (self.modules | statements.modules_in_use()) - {"__main__", "__mp_main__"}
        importable = {name for name in modules if getattr(sys.modules.get(name), "__spec__", None)}
        return _bind_in_child, (importable, statements.config_text(statements.bound()))


def _bind_in_child(modules: set[str], text: str) -> _Bindings:
    for module in sorted(modules):
        try:
            importlib.import_module(module)
        except ImportError:  # it was loaded from a path, and the child cannot be using it either
            continue
    with gin.unlock_config():
        gin.parse_config(text, skip_unknown=True)
    return _Bindings(modules)


@contextmanager
def bindings_inherited(objective: Any) -> Iterator[None]:
    # multiprocessing copies this table into each new process, and unpickles it before the process's target.
    inherited = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    inherited[__name__] = _Bindings({getattr(objective, "__module__", None) or "__main__"})
    try:
        yield
    finally:
        inherited.pop(__name__, None)
