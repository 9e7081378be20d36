"""The deployment script, against a mock of the Hub client."""

import importlib.metadata
from types import SimpleNamespace
from unittest import mock

import pytest
from huggingface_hub import CommitOperationAdd, SpaceCard, Volume

from scripts import deploy

SPACE = "me/ppc"


@pytest.fixture
def hub():
    with mock.patch.object(deploy, "HfApi", autospec=True) as api:
        hub = api.return_value
        hub.repo_exists.return_value = True
        hub.list_repo_files.return_value = [".gitattributes", "app.py", "removed.py"]
        hub.get_space_variables.return_value = {}
        hub.get_space_runtime.return_value = SimpleNamespace(volumes=None)
        yield hub


def get_operations(hub):
    return {operation.path_in_repo: operation for operation in hub.create_commit.call_args.args[1]}


def test_the_readme_front_matter_configures_a_space():
    card = SpaceCard.load(deploy.ROOT / "README.md").data
    assert (card.sdk, card.python_version) == ("gradio", "3.12")
    assert (deploy.ROOT / card.app_file).exists()
    assert card.sdk_version == importlib.metadata.version("gradio")
    assert len(card["short_description"]) <= 60


def test_a_new_space_gets_zero_gpu_its_torch_and_a_private_bucket(hub):
    hub.repo_exists.return_value = False
    deploy.main(SPACE)
    assert hub.create_repo.call_args.kwargs["space_hardware"] == "zero-a10g"
    operations = get_operations(hub)
    assert {"app.py", "assets/pairs/cats-away-16.safetensors"} <= operations.keys()
    assert not any(path.startswith(".venv") for path in operations)
    requirements = operations["requirements.txt"].path_or_fileobj.decode().splitlines()
    assert [line for line in requirements if line.startswith("torch")] == [deploy.ZERO_GPU_TORCH]
    assert hub.create_bucket.call_args.kwargs["private"]
    (volume,) = hub.set_space_volumes.call_args.args[1]
    assert hub.add_space_variable.call_args.args[1:] == ("PPC_DB", f"{volume.mount_path}/ppc.db")


def test_the_other_volumes_stay_mounted(hub):
    other = Volume(type="bucket", source="me/notes", mount_path="/data")
    hub.get_space_runtime.return_value.volumes = [other]
    deploy.main(SPACE)
    kept, added = hub.set_space_volumes.call_args.args[1]
    assert kept == other and added.mount_path != other.mount_path
    assert hub.add_space_variable.call_args.args[2] == f"{added.mount_path}/ppc.db"


def test_a_redeployment_changes_only_files_and_stops_the_old_server_first(hub):
    hub.get_space_variables.return_value = {"PPC_DB": "/elsewhere/runs.db"}
    deploy.main(SPACE)
    writes = [name for name, *_ in hub.method_calls if not name.startswith(("get", "list", "repo"))]
    assert writes == ["pause_space", "create_commit", "restart_space"]
    operations = get_operations(hub).items()
    deleted = [path for path, each in operations if not isinstance(each, CommitOperationAdd)]
    assert deleted == ["removed.py"]


def test_a_failed_upload_restarts_the_space(hub):
    hub.create_commit.side_effect = ConnectionError
    with pytest.raises(ConnectionError):
        deploy.main(SPACE)
    hub.restart_space.assert_called_once()
