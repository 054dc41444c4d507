"""Packs a task so that a process without the user's files can build it again."""

import functools
import importlib.metadata
import io
import os
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, Self

import cloudpickle

from raytrainer._core.errors import ConfigError
from raytrainer._core.pickling import pickle_modules_by_name
from raytrainer._core.secrets import redact_param

PACKAGE = Path(__file__).parents[2]
_TO_SERVE = ("cloudpickle", "numpy", "pandas", "pyarrow", "safetensors", "torch", "xxhash")


@dataclass(frozen=True)
class PackedTask:
    """A pickled `make_task`, with the top-level modules that it imports."""

    pickled: bytes
    imports: frozenset[str]

    @classmethod
    def of(cls, make_task: Callable[[], Any]) -> Self:
        """Pickle `make_task`. The code that it uses from the user's own modules is included by value."""
        pickle_modules_by_name()
        own = set(_users_modules(make_task)) - cloudpickle.list_registry_pickle_by_value()
        pickler = _Pickler(content := io.BytesIO())
        for name in own:
            cloudpickle.register_pickle_by_value(sys.modules[name])
        try:
            pickler.dump(make_task)
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(
                f"make_task can't be stored for Run.log_model: {error}. Open files, locks and connections inside "
                "the task's constructor, not at the top of its module or in its arguments."
            ) from None
        finally:
            for name in own:
                cloudpickle.unregister_pickle_by_value(sys.modules[name])
        return cls(content.getvalue(), frozenset(pickler.imports))

    def requirements(self) -> list[str]:
        """Return pinned pip requirements. raytrainer isn't one, since its code is copied into the model."""
        providers = importlib.metadata.packages_distributions()
        names = {name for module in self.imports - {PACKAGE.name} for name in providers.get(module, ())}
        versions = {name: importlib.metadata.version(name) for name in sorted({*names, *_TO_SERVE})}
        return [f"{name}=={version.partition('+')[0]}" for name, version in versions.items()]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that records the modules that the pickle will import, and refuses credentials."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.imports: set[str] = set()

    def persistent_id(self, value: Any) -> None:
        if isinstance(value, ModuleType | FunctionType | type):
            module = value.__name__ if isinstance(value, ModuleType) else value.__module__
            self.imports.add(str(module).partition(".")[0])
        named = value.items() if type(value) is dict else [("", value)] if type(value) is str else ()
        for name, text in named:
            if isinstance(name, str) and isinstance(text, str) and _is_credential(name, text):
                raise ConfigError(
                    f"make_task holds a credential{f' in {name!r}' if name else ''}, and Run.log_model would store "
                    "it. Read it from the environment inside the task."
                )


def _is_credential(name: str, text: str) -> bool:
    is_a_word = name.lower() == "token" and len(text) < 16  # A short "token" is probably from a vocabulary.
    return bool(text) and not is_a_word and redact_param(name, text) != text


def _users_modules(make_task: Any) -> list[str]:
    """Return the modules under the working directory or beside the task's code, except installed packages."""
    while isinstance(make_task, functools.partial):
        make_task = make_task.func
    home = sys.modules.get(str(getattr(make_task, "__module__", "")).partition(".")[0])
    roots = [Path.cwd(), *(file.parent for file in [_file_of(home)] if file)]
    installed = [
        PACKAGE,
        *(Path(sysconfig.get_path(kind)).resolve() for kind in ("stdlib", "purelib", "platlib")),
    ]
    return [
        name
        for name, module in list(sys.modules.items())
        if (file := _file_of(module))
        and module.__name__ == name
        and file.suffix == ".py"
        and any(map(file.is_relative_to, roots))
        and not any(map(file.is_relative_to, installed))
        and not {"site-packages", "dist-packages"} & set(file.parts)
    ]


def _file_of(module: Any) -> Path | None:
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return Path(file).resolve() if isinstance(file, str) and os.path.isabs(file) else None
