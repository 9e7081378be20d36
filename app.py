"""The entry point on Hugging Face Spaces."""

from contextlib import suppress

with suppress(ImportError):
    import spaces  # noqa: F401  (ZeroGPU needs it before torch)

from ppc.__main__ import run_command

if __name__ == "__main__":
    run_command(["serve"])
