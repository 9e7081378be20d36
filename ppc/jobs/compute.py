"""The models and classifiers that jobs compute with, each loaded once."""

import os
import sys
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from transformers.utils import logging

from ppc.config import DEFAULT_LABEL, DEFAULT_SCORER
from ppc.engine import Model, load_model
from ppc.evaluation.classifier import TextClassifier
from ppc.jobs.scheduler import call_in_thread

preloaded: dict[tuple[str, ...], Any] = {}  # by the arguments of `get_model` or `get_classifier`
_load_cached_model = lru_cache(maxsize=3)(load_model)  # a base model, a context model and a judge
_load_cached_classifier = lru_cache(maxsize=2)(TextClassifier.load)
_load_locks: dict[str, threading.Lock] = {}

logging.disable_progress_bar()
if sys.platform != "win32":  # a forked process would wait for its parent's threads forever
    os.register_at_fork(after_in_child=_load_locks.clear)


def get_model(name: str) -> Model:
    return preloaded.get((name,)) or call_in_thread(_call_loader, _load_cached_model, name)


def get_classifier(name: str = DEFAULT_SCORER, label: str = DEFAULT_LABEL) -> TextClassifier:
    loader = _load_cached_classifier
    return preloaded.get((name, label)) or call_in_thread(_call_loader, loader, name, label)


def _call_loader[T](loader: Callable[..., T], name: str, *arguments: str) -> T:
    with _load_locks.setdefault(name, threading.Lock()):
        return loader(name, *arguments)
