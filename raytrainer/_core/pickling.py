"""Lets cloudpickle handle code that refers to special modules such as `torch.classes`.

cloudpickle includes every submodule whose name a function uses, but fails on instances of `ModuleType`
subclasses, such as `torch.classes` and `torch.backends.cudnn`. Without this, a task with an attribute named
`classes` could not be sent to a worker.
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
