"""One function for each kind of run, which the CLI, the API and the page all call.

The modules that hold those functions import torch. So `jobs.compression` and the others are
imported on first use, and a command can validate its arguments, or the page be served, before that.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ppc.jobs import compression as compression
    from ppc.jobs import compute as compute
    from ppc.jobs import evaluation as evaluation
    from ppc.jobs import inspection as inspection
    from ppc.jobs import steering as steering


def __getattr__(name: str) -> ModuleType:
    if name not in ("compression", "compute", "evaluation", "inspection", "steering"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
