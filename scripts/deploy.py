"""Deploy the tracked files to a Hugging Face Space, with a private bucket for its history.

python scripts/deploy.py USER/SPACE [--hardware NAME]    # after `hf auth login`
"""

import re
import subprocess
from pathlib import Path

import typer
from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    SpaceHardware,
    Volume,
)

ROOT = Path(__file__).parents[1]
MOUNT_PATHS = "/data", "/ppc-history"  # the second is for a Space that uses the first
ZERO_GPU_TORCH = "torch==2.11.0"  # ZeroGPU refuses to start with a version outside its list


def build_requirements() -> bytes:
    requirements = (ROOT / "requirements.txt").read_text("utf-8")
    return re.sub(r"(?m)^torch\b.*", ZERO_GPU_TORCH, requirements).encode()


def list_file_operations(
    hub: HfApi, space: str
) -> list[CommitOperationAdd | CommitOperationDelete]:
    """Return the operations that make the Space's files equal to the tracked ones."""
    names = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    files: dict[str, Path | bytes] = {
        name: ROOT / name for name in names if (ROOT / name).is_file()
    }
    files["requirements.txt"] = build_requirements()
    stale_names = set(hub.list_repo_files(space, repo_type="space")) - {*files, ".gitattributes"}
    return [
        *(CommitOperationAdd(name, content) for name, content in files.items()),
        *map(CommitOperationDelete, sorted(stale_names)),
    ]


def mount_history(hub: HfApi, space: str) -> None:
    """Mount a bucket beside the Space's other volumes, unless PPC_DB is already set."""
    if "PPC_DB" in hub.get_space_variables(space):
        return
    bucket, volumes = f"{space}-history", hub.get_space_runtime(space).volumes or []
    volume = next((each for each in volumes if each.source == bucket), None)
    if volume is None:
        used_paths = {each.mount_path for each in volumes}
        mount_path = next(path for path in MOUNT_PATHS if path not in used_paths)
        volume = Volume(type="bucket", source=bucket, mount_path=mount_path)
        hub.create_bucket(bucket, private=True, exist_ok=True)
        hub.set_space_volumes(space, [*volumes, volume])
    hub.add_space_variable(space, "PPC_DB", f"{volume.mount_path}/ppc.db")


def main(space: str, hardware: SpaceHardware | None = None) -> None:
    """A new Space gets ZeroGPU, the only hardware that a free account can choose."""
    hub = HfApi()
    if is_new := not hub.repo_exists(space, repo_type="space"):
        new_hardware = hardware or SpaceHardware.ZERO_A10G
        hub.create_repo(space, repo_type="space", space_sdk="gradio", space_hardware=new_hardware)
    operations = list_file_operations(hub, space)
    if not is_new:
        # Otherwise the old server would go on saving runs after the new one restored its snapshot.
        hub.pause_space(space)
    try:
        mount_history(hub, space)
        hub.create_commit(space, operations, repo_type="space", commit_message="Deploy ppc")
        if hardware and not is_new:
            hub.request_space_hardware(space, hardware)
    finally:
        if not is_new:
            hub.restart_space(space)
    print(f"https://huggingface.co/spaces/{space}")


if __name__ == "__main__":
    typer.run(main)
