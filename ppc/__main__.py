"""The entry point of the ppc command."""

import atexit
import gc
import os
import sys

GC_THRESHOLD = 50_000


def run_command(arguments: list[str] | None = None) -> None:
    """Run `cli.main` in its own process.

    torch and transformers create a million objects. Collecting them during the imports, and
    freeing them at exit, would take a second each.
    """
    status = 1

    def exit_without_finalization() -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)

    gc.set_threshold(GC_THRESHOLD)
    atexit.register(exit_without_finalization)  # runs after the handlers that are registered later
    from ppc.cli import main

    try:
        main(arguments)
    except SystemExit as error:  # raised on success too
        status = int(error.code or 0)


if __name__ == "__main__":
    run_command()
