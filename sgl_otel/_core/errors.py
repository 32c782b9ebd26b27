"""The errors that callers may catch."""

import importlib
from typing import Any


class Error(Exception):
    """The base of every error that sgl_otel raises."""


class SettingError(Error, ValueError):
    """An argument or environment variable has a value that cannot be used."""


class MissingExtraError(Error, ImportError):
    """A feature needs a library that only an extra installs."""


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{error.name or module} is not installed: "
            f"run pip install '.[{extra}]' in a clone of sgl-otel"
        ) from None
