"""Compress a prompt into a few soft tokens, and steer a model while it generates.

`__init__.pyi` lists the public names. Each is imported on first use, so `import ppc` is light.
A function's arguments are checked against its annotations.
"""

import ast
from importlib import import_module
from pathlib import Path

_EXPORT_MODULES = {
    alias.name: str(node.module)
    for node in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(node, ast.ImportFrom)
    for alias in node.names
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> object:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'ppc' has no attribute {name!r}")
    from ppc.validation import validate_argument_types

    value = getattr(import_module(_EXPORT_MODULES[name]), name)
    if not isinstance(value, type):
        value = validate_argument_types(value)
        value.__module__ = __name__  # where pickle finds this object
    return globals().setdefault(name, value)
