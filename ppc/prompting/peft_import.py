"""Read a PEFT prompt-tuning adapter from its directory, one of its files, or a ZIP archive."""

import json
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
from torch import Tensor

from ppc.errors import InputError

CONFIG_NAME, WEIGHTS_NAME = "adapter_config.json", "adapter_model.safetensors"
TEMPLATE_NAME = "template.json"  # in ppc's export for a chat model
FILE_NAMES = CONFIG_NAME, WEIGHTS_NAME, TEMPLATE_NAME
TENSOR_NAME = "prompt_embeddings"
EMBEDDING_TYPES = ("PROMPT_TUNING", "P_TUNING")  # both save their final input vectors
ARCHIVE_ERRORS = zipfile.BadZipFile, zlib.error, EOFError
MAX_ARCHIVED_BYTES = 2**28  # for one decompressed file: 8,192 vectors of 8,192 float32 values


@dataclass(frozen=True)
class PeftAdapter:
    embeddings: Tensor  # [n, hidden_size]
    model_name: str  # empty without adapter_config.json
    initial_text: str
    weights_file: bytes
    has_template_prefix: bool  # whether `embeddings` start with a chat template's tokens


def is_adapter_path(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() == ".zip" or path.name.startswith("adapter_config")


def read_adapter(path: Path) -> PeftAdapter:
    """Raises InputError, or an error from reading or parsing a file."""
    files = _read_archive(path) if path.suffix.lower() == ".zip" else _read_directory(path)
    config = json.loads(files.get(CONFIG_NAME, "{}"))
    if not isinstance(config, dict):
        raise InputError(f"Its {CONFIG_NAME} is not a JSON object.")
    if (peft_type := config.get("peft_type", EMBEDDING_TYPES[0])) not in EMBEDDING_TYPES:
        raise InputError(f"Its peft_type is {peft_type!r:.40}; ppc reads only prompt tuning.")
    if (task_type := config.get("task_type")) not in ("CAUSAL_LM", None):
        raise InputError(f"Its task_type is {task_type!r:.40}; ppc reads only CAUSAL_LM.")
    if WEIGHTS_NAME not in files:
        raise InputError(
            f"It has no {WEIGHTS_NAME}. ppc does not unpickle adapter_model.bin; load that with "
            "PEFT and call save_pretrained."
        )
    if list(tensors := safetensors.torch.load(files[WEIGHTS_NAME])) != [TENSOR_NAME]:
        raise InputError(f"Its tensors are {list(tensors)!r:.80}, not only {TENSOR_NAME}.")
    embeddings = tensors[TENSOR_NAME]
    shape = list(embeddings.shape)
    expected = [config.get(key) for key in ("num_virtual_tokens", "token_dim")]
    if any(size not in (None, actual) for size, actual in zip(expected, shape, strict=False)):
        raise InputError(f"Its {TENSOR_NAME} is shaped {shape}, but its config gives {expected}.")
    name, text = config.get("base_model_name_or_path"), config.get("prompt_tuning_init_text")
    return PeftAdapter(
        embeddings, str(name or ""), str(text or ""), files[WEIGHTS_NAME], TEMPLATE_NAME in files
    )


def _read_directory(path: Path) -> dict[str, bytes]:
    """`path` is the directory, its config, or its weights under any name."""
    directory = path if path.is_dir() else path.parent
    paths = {name: directory / name for name in FILE_NAMES}
    if not is_adapter_path(path) and path.name != WEIGHTS_NAME:
        paths = {WEIGHTS_NAME: path}
    return {name: file.read_bytes() for name, file in paths.items() if file.exists()}


def _read_archive(path: Path) -> dict[str, bytes]:
    files = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if (name := member.filename.rpartition("/")[2]) not in FILE_NAMES:
                continue
            if name in files:
                raise InputError(f"It has more than one {name}. Archive a single adapter.")
            with archive.open(member) as file:
                files[name] = file.read(MAX_ARCHIVED_BYTES + 1)
            if len(files[name]) > MAX_ARCHIVED_BYTES:
                raise InputError(f"Its {name} exceeds {MAX_ARCHIVED_BYTES:,} bytes.")
    return files
