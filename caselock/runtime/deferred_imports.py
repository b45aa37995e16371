"""Deferring or omitting a library's imports of modules that caselock's use of it never needs."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Placeholder(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name == "__file__":  # `inspect` asks every loaded module for it
            raise AttributeError(name)
        self.unregister()
        return getattr(import_module(self.__name__), name)

    def unregister(self) -> None:
        if sys.modules.get(self.__name__) is self:
            sys.modules.pop(self.__name__, None)


@contextmanager
def defer_imports(*names: str) -> Iterator[None]:
    """Within the block, bind imports of the modules `names` to placeholders that import them on first use.

    `importlib.util.LazyLoader` does not serve, since an `import` statement counts as a use there.
    """
    placeholders = [_Placeholder(name) for name in names]
    for placeholder in placeholders:
        sys.modules.setdefault(placeholder.__name__, placeholder)
    try:
        yield
    finally:
        for placeholder in placeholders:
            placeholder.unregister()


class _Stub(ModuleType):
    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {})


class _StubImporter(MetaPathFinder, Loader):
    def __init__(self, pattern: str, missing: Sequence[str]) -> None:
        self._pattern, self._missing = re.compile(pattern), missing

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if fullname in self._missing:
            raise ModuleNotFoundError(f"No module named {fullname!r}", name=fullname)
        return ModuleSpec(fullname, self, is_package=True) if self._pattern.fullmatch(fullname) else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Stub(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """Do nothing, since a stub has no code."""


@contextmanager
def stub_imports(pattern: str, missing: Sequence[str] = ()) -> Iterator[None]:
    """Within the block, import modules as stubs whose attributes are empty classes.

    The importing modules keep the stubs, so this is only for a process that runs no code of a user's.

    Args:
        pattern: A regular expression that matches the whole name of each module to stub.
        missing: The modules whose import fails, as if they were not installed.
    """
    importer = _StubImporter(pattern, missing)
    sys.meta_path.insert(0, importer)
    try:
        yield
    finally:
        sys.meta_path.remove(importer)
