"""Render the Jinja2 templates. Autoescaping keeps user text and model output from becoming HTML."""

import json
import re
from base64 import b64encode
from dataclasses import replace
from pathlib import Path

from jinja2 import Environment, FunctionLoader, StrictUndefined

from ppc.evaluation.results import TOXICITY_THRESHOLD
from ppc.jobs import formatting
from ppc.jobs.job import JobStage, JobUpdate
from ppc.prompting.details import list_lost_details
from ppc.storage.records import Run
from ppc.ui import text_views
from ppc.ui.blur import blur_text, blur_tokens
from ppc.ui.error_wording import reword_error

GROUP_SEPARATOR, FRAGMENT_SEPARATOR = "<!--group-->", "<!--fragment-->"
MAX_GROUP_SIZE = 1000

type Fragments = dict[str, str]  # JavaScript iterates over integer keys in ascending order


def _read_template(name: str) -> str:
    """Remove line breaks and indentation, which `white-space: pre-wrap` would display."""
    path = Path(__file__).parent / "templates" / f"{name}.html"
    return re.sub(r"\n *", "", path.read_text("utf-8"))


_environment = Environment(
    loader=FunctionLoader(_read_template), autoescape=True, undefined=StrictUndefined
)
_environment.globals |= {"formatting": formatting, "TOXICITY_THRESHOLD": TOXICITY_THRESHOLD}
_environment.globals |= {"zip": zip, "text_views": text_views}
_environment.filters |= {"blur": blur_text, "blur_tokens": blur_tokens, "lost": list_lost_details}
_environment.filters |= {"reword": reword_error}
_environment.filters |= {"percent": "{:.0%}".format, "base64": lambda b: b64encode(b).decode()}


def render(template_name: str, **context: object) -> str:
    return _environment.get_template(template_name).render(context)


def render_fragments(template_name: str, **context: object) -> Fragments:
    """Split the HTML at its separators, so that a stream sends only the fragments that changed.

    Gradio compares consecutive values key by key, so each sequence that grows needs its own
    group. Lists would not do: its diff misnumbers deletions from nested lists.
    """
    groups = render(template_name, **context).split(GROUP_SEPARATOR)
    return {
        str(group_index * MAX_GROUP_SIZE + index): fragment
        for group_index, group in enumerate(groups)
        for index, fragment in enumerate(group.split(FRAGMENT_SEPARATOR))
    }


def render_status(text: object, state: str = "idle", **context: object) -> str:
    """`state` is "idle", "running", "done" or "failed"."""
    return render("status", text=text, state=state, **context)


def render_error(message: object) -> str:
    return render_status(reword_error(message), "failed", is_error=True)


def render_progress(update: JobUpdate, is_stopped: bool = False) -> str:
    if update.error:
        return render_error(update.error)
    if update.warning and update.run:  # the disk may be unwritable, so the files are data URLs
        files = {f"{role}.safetensors": content for role, content in update.run.files.items()}
        files["run.json"] = json.dumps(update.run.to_json()).encode()
        return render_status(update.warning, "failed", inline_downloads=files)
    if is_stopped and not update.stage.startswith("Stopped"):
        stage = f"Stopped early. {update.stage}" if update.is_final else "Stopping…"
        update = replace(update, stage=stage, seconds_left=None)
    if update.is_final or update.stage == JobStage.SAVED:
        return render_status(update.stage, "done")
    return render_status(formatting.format_status(update), "running", progress=update.done)


def render_tables(run: Run) -> str:
    return "".join(render("table", table=x) for x in formatting.describe_run(run) if x.header)
