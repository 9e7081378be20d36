"""The ppc command. Commands import torch only after they have validated their arguments."""

import sys
from io import TextIOWrapper
from typing import cast

import typer

from ppc.cli import compression_commands, generation_commands, storage_commands, terminal
from ppc.errors import InputError

app = typer.Typer(
    help="Compress a prompt into a few soft tokens, and steer a model while it generates.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command("serve")
def serve_page() -> None:
    """Start the web page. GRADIO_SERVER_PORT sets its port."""
    from ppc.ui import launch

    launch()


for module in compression_commands, generation_commands, storage_commands:
    app.add_typer(module.app)


def main(arguments: list[str] | None = None) -> None:
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    try:
        app(arguments)
    except InputError as error:
        terminal.print_warning(f"ppc: {error}")
        sys.exit(2)
