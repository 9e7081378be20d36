"""The Gradio page and its API."""

from ppc.ui.server import launch

__all__ = ["launch"]
