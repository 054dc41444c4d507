"""Lets a script's own classes travel although they mention modules of a class of their own.

cloudpickle sends every submodule whose name a function uses, and can't send those like `torch.classes` or
`torch.backends.cudnn`. So a task with an attribute named `classes` would never reach a worker.
"""

import copyreg
import importlib
import sys
from types import ModuleType
from typing import Any


def pickle_modules_by_name() -> None:
    for kind in {type(module) for module in list(sys.modules.values())}:
        if issubclass(kind, ModuleType) and kind is not ModuleType and kind.__reduce__ is object.__reduce__:
            copyreg.pickle(kind, _by_name)


def _by_name(module: ModuleType) -> tuple[Any, tuple[str]]:
    names = (name for name, each in list(sys.modules.items()) if each is module)
    return importlib.import_module, (next(names, module.__name__),)
