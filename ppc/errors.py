"""The exceptions that ppc raises for invalid input."""


class InputError(ValueError):
    """Invalid input. The message is for the user, and names the cause and the remedy."""


class StoreError(InputError):
    """The database cannot be read or written."""


class RunNotFoundError(InputError):
    def __init__(self, run_id: str) -> None:
        super().__init__(f"There is no run {run_id!r:.60}. It may be deleted, or no longer shared.")
