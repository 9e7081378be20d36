"""Links that reopen a run. The run's id is the secret, and it opens only while it is shared."""

from urllib.parse import urlsplit

import gradio as gr

from ppc.errors import InputError
from ppc.ui import cards
from ppc.ui.hosting import Host

PARAMETER = "run"
FORGETS = "This Space has no lasting storage: History is lost when it restarts, and Share is off."


def share(host: Host, run_id: str, request: gr.Request) -> str:
    """Share the run, and return a status line with its link."""
    if host.forgets:
        raise InputError(FORGETS)
    host.store(request).set_shared(run_id)
    return link(run_id, request)


def link(run_id: str, request: gr.Request) -> str:
    page = urlsplit(request.headers.get("referer") or str(request.base_url))
    address = page._replace(query=f"{PARAMETER}={run_id}", fragment="").geturl()
    warning = (
        "Anyone with this link sees the run, and its prompt, until you withdraw it in History."
    )
    return cards.shared(address, warning)
