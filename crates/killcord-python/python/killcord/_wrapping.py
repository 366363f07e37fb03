"""Puts a wrapper around another module's function, once that module has been imported.

Importing them all at once would slow every start, and would come before gevent's patches.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import BuiltinFunctionType, ModuleType
from typing import Any

from killcord._errors import Error

_AWAITED: dict[str, list[Callable[[Any], None]]] = {}
Original = Callable[..., Any]


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` is given the original, or a property's setter, and then the call's arguments."""
    original = getattr(owner, name, None)
    if original is None:
        raise Error(f"this version of {owner.__name__} has no `{name}`, so it cannot be guarded")
    if hasattr(original, "_killcord_wraps"):
        return
    if isinstance(original, BuiltinFunctionType):
        return _replace_everywhere(original, _Builtin(owner, wrapper, original))
    if isinstance(original, property):
        return setattr(owner, name, original.setter(functools.partial(wrapper, original.fset)))
    is_class_method = isinstance(vars(owner).get(name), classmethod)
    function = original.__func__ if is_class_method else original

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(function, *args, **kwargs)

    wrapped._killcord_wraps = True  # type: ignore[attr-defined]
    setattr(owner, name, classmethod(wrapped) if is_class_method else wrapped)


class _Builtin:
    """Like the function that it stands for, it can be pickled, and never becomes a method."""

    _killcord_wraps = True

    def __init__(self, module: Any, wrapper: Callable[..., Any], original: Original) -> None:
        functools.update_wrapper(self, original)
        self.__module__, self._wrapper, self._original = module.__name__, wrapper, original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._original, *args, **kwargs)

    def __reduce__(self) -> str:
        return self._original.__name__


def _replace_everywhere(original: Original, wrapped: Original) -> None:
    """`from os import system as run` has usually run before `connect`."""
    for module_name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and module_name != original.__module__:
            # Plain attribute access would load a lazy module.
            names = ModuleType.__getattribute__(module, "__dict__")
            names.update({name: wrapped for name, it in names.copy().items() if it is original})


def when_imported(name: str, act: Callable[[Any], None]) -> None:
    if module := sys.modules.get(name):
        return act(module)
    _AWAITED.setdefault(name, []).append(act)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _Finder:
    def find_spec(self, name: str, *_where: object, **_target: object) -> ModuleSpec | None:
        # Taken out while the real finders are asked, or this one would be asked again.
        if (acts := _AWAITED.pop(name, None)) is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            _AWAITED[name] = acts
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for act in _AWAITED.pop(module.__name__, []):
            act(module)


_FINDER = _Finder()
