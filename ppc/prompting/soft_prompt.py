"""The soft prompt, and the safetensors file that holds one."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ppc import validation
from ppc.engine import Model, PackedKV, PrefixCache, extend_prefix, prefill_prompt
from ppc.errors import InputError
from ppc.file_io import write_file_atomically
from ppc.prompting.details import Detail
from ppc.prompting.peft_import import ARCHIVE_ERRORS, TENSOR_NAME, is_adapter_path, read_adapter
from ppc.validation import (
    validate_argument_types,
    validate_choice,
    validate_integer,
    validate_number,
)

FORMAT_VERSIONS = {"embedding": "1", "deep": "1", "adaptive": "2"}
TENSOR_RANKS = {
    "embedding": {"embeddings": 2},
    "deep": {"keys": 4, "values": 4, "last_hidden": 1},
    "adaptive": {"keys": 2, "values": 2, "lengths": 2, "last_hidden": 1},  # "biases" is optional
}
PLACEMENTS = ("plain", "system", "adapter")
MAX_TEMPLATE_TOKENS = 4096  # before the system message
MAX_SOURCE_TOKENS = 4 * validation.MAX_CHARACTERS  # one for each UTF-8 byte
MAX_MODEL_NAME_LENGTH = 4096
MAX_MAGNITUDE = 1e15  # the square of a larger value, summed in a norm, could overflow float32
FIDELITY_RANGE = -1e12, 1.01  # a poor prompt is far below 0, and rounding can exceed 1
MEASUREMENT_RANGES = {
    "fidelity": FIDELITY_RANGE,
    "truncation_fidelity": FIDELITY_RANGE,
    "long_fidelity": FIDELITY_RANGE,
    "leading_fidelity": FIDELITY_RANGE,
    "fidelity_margin": (0, math.inf),
}
TEXT_FIELDS = "form", "model", "model_fingerprint", "source_text", "placement"


@dataclass(frozen=True, eq=False)
class SoftPrompt:
    """n soft tokens that replace a hard prompt, for one model's weights."""

    form: str
    tensors: dict[str, Tensor] = field(repr=False)  # on the CPU; float32, except int64 lengths
    model: str
    model_fingerprint: str = field(repr=False)  # empty for an adapter, which has none
    next_position: int
    source_text: str = field(default="", repr=False)
    fidelity: float | None = None
    truncation_fidelity: float | None = None  # of the source's last n tokens, on the same samples
    # "system": it follows a chat template's prefix, which it excludes.
    # "adapter": it precedes the model's whole input, including BOS or the chat template.
    placement: str = "plain"
    chunk_count: int = 1  # above 1, the text exceeded context_length and the fidelities are means
    ends_in_space: bool = False  # for a copy without its source text
    long_fidelity: float | None = None  # over 256 tokens, where that was measured
    details: list[Detail] | None = field(default=None, repr=False)  # None if not measured
    fidelity_margin: float | None = None  # half the width of the 95% interval of `fidelity`
    leading_fidelity: float | None = None  # of the source's first n tokens

    def __post_init__(self) -> None:
        ranks = TENSOR_RANKS[validate_choice("form", self.form, TENSOR_RANKS)]
        validate_choice("placement", self.placement, PLACEMENTS)
        shapes = {name: list(tensor.shape) for name, tensor in self.tensors.items()}
        if self.form == "adaptive" and "biases" in shapes:
            ranks = ranks | {"biases": 1}
        if (
            {name: len(shape) for name, shape in shapes.items()} != ranks
            or shapes.get("keys") != shapes.get("values")
            or any(0 in shape for shape in shapes.values())
        ):
            raise InputError(f"Tensors shaped {shapes} do not make the {self.form} form.")
        if self.form == "adaptive":
            _validate_packed_tensors(self.tensors)
        if not all(tensor.abs().max() <= MAX_MAGNITUDE for tensor in self.tensors.values()):
            raise InputError(f"Some of its values are NaN, or exceed {MAX_MAGNITUDE:g}.")
        validate_integer("next_position", self.next_position, 1)
        validate_integer("pieces", self.chunk_count, 1)
        if self.form == "embedding" and self.placement != "system" and self.next_position != self.n:
            raise InputError(f"next_position is {self.next_position}, but n is {self.n}.")

    @property
    def n(self) -> int:
        """The number of soft tokens. In the adaptive form, the mean head length, rounded up."""
        if self.form == "adaptive":
            return math.ceil(len(self.tensors["keys"]) / self.tensors["lengths"].numel())
        return self.tensors["embeddings" if self.form == "embedding" else "keys"].shape[-2]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def ends_in_word(self) -> bool:
        """Whether text that follows needs a space."""
        return not (self.ends_in_space or self.source_text[-1:].isspace())

    def without_text(self) -> "SoftPrompt":
        """Return a copy without `source_text`. The tensors may still reveal some of it."""
        return replace(self, source_text="", ends_in_space=not self.ends_in_word, details=None)

    @classmethod
    def from_embeddings(cls, model: Model, text: str, embeddings: Tensor) -> "SoftPrompt":
        """Return the embedding form for `embeddings` [n, hidden_size], which stand for `text`."""
        next_position = len(model.template_prefix_ids) + len(embeddings)
        return cls._from_tensors(model, text, "embedding", next_position, embeddings=embeddings)

    @classmethod
    def from_prefix_cache(cls, model: Model, text: str, prefix: PrefixCache) -> "SoftPrompt":
        """Return the deep form for `prefix`, without the chat template's part of it."""
        assert not prefix.packed, "Use from_packed_kv."
        keys, values = (
            states[:, :, len(model.template_prefix_ids) :]
            for states in (prefix.keys, prefix.values)
        )
        tensors = {"keys": keys, "values": values, "last_hidden": prefix.last_hidden}
        return cls._from_tensors(model, text, "deep", prefix.next_position, **tensors)

    @classmethod
    def from_packed_kv(
        cls, model: Model, text: str, packed: PackedKV, next_position: int, last_hidden: Tensor
    ) -> "SoftPrompt":
        """Return the adaptive form for `packed`, which excludes the chat template's prefix."""
        tensors = {"keys": packed.keys, "values": packed.values, "lengths": packed.lengths}
        tensors |= {"biases": packed.biases} if packed.biases.any() else {}
        tensors["last_hidden"] = last_hidden
        return cls._from_tensors(model, text, "adaptive", next_position, **tensors)

    @classmethod
    def _from_tensors(
        cls, model: Model, text: str, form: str, next_position: int, **tensors: Tensor
    ) -> "SoftPrompt":
        fields = form, _copy_tensors(tensors), model.name, model.fingerprint, next_position, text
        return cls(*fields, placement=model.placement)

    def validate_model(self, model: Model) -> None:
        """Raise InputError unless this soft prompt was trained for `model` and fits it."""
        if self.placement == "adapter":
            _validate_adapter_model(self.model, model.name)
        elif self.model_fingerprint != model.fingerprint:
            raise InputError(
                f"This soft prompt was made for the weights of {self.model}, and those of "
                f"{model.name} differ. Use that model, or compress the text again with this one."
            )
        if self.placement not in (model.placement, "adapter"):
            raise InputError(
                f"This soft prompt has {self.placement} placement, but {model.name} has "
                f"{'a' if model.chat_template else 'no'} chat template. Compress the text again."
            )
        layer_count, kv_head_count, head_dim = model.cache_shape
        expected_shapes = {
            "embeddings": (self.n, model.hidden_size),
            "keys": (layer_count, kv_head_count, self.n, head_dim),
            "lengths": (layer_count, kv_head_count),
            "last_hidden": (model.hidden_size,),
        }
        if self.form == "adaptive":
            expected_shapes["keys"] = len(self.tensors["keys"]), head_dim
        for name, tensor in self.tensors.items():
            if tensor.shape != expected_shapes.get(name, tensor.shape):
                raise InputError(
                    f"This soft prompt is damaged, or for another model: {name} is shaped "
                    f"{list(tensor.shape)}, and {model.name} needs {list(expected_shapes[name])}."
                )
        length = max(self.next_position, len(model.template_prefix_ids) + self.n)
        validation.validate_context_length("The soft prompt", length, model.context_length)

    def get_following_ids(self, model: Model) -> list[int]:
        """Return the tokens in the prefix cache after an adapter: BOS, or the template's prefix."""
        start_ids = model.template_prefix_ids or [model.bos_token_id] * model.bos_count
        return start_ids if self.placement == "adapter" else []

    def build_prefix_cache(self, model: Model) -> PrefixCache:
        """Return the state of `model` after this prompt, including any chat template's prefix."""
        self.validate_model(model)
        tensors = {name: tensor.to(model.device) for name, tensor in self.tensors.items()}
        if self.placement == "adapter":
            following = model.embed_tokens(self.get_following_ids(model))
            return extend_prefix(model, None, torch.cat([tensors["embeddings"], following]))
        if self.form == "embedding":
            return prefill_prompt(model, tensors["embeddings"])
        template = prefill_prompt(model).remove_tokens(0 if model.template_prefix_ids else 1)
        keys, values, last_hidden = tensors["keys"], tensors["values"], tensors["last_hidden"]
        if self.form == "deep":
            prefix = template.append_tokens(keys, values, last_hidden)
        else:
            biases = tensors.get("biases", keys.new_zeros(len(keys)))
            packed = PackedKV(keys, values, biases, self.tensors["lengths"])
            prefix = replace(template, last_hidden=last_hidden, packed=packed)
        return replace(prefix, next_position=self.next_position)

    def get_metadata(self) -> dict[str, str]:
        names = *TEXT_FIELDS, *MEASUREMENT_RANGES, "next_position", "ends_in_space"
        metadata = {name: getattr(self, name) for name in names}
        metadata |= {"format_version": FORMAT_VERSIONS[self.form], "pieces": self.chunk_count}
        if self.details is not None:
            metadata["details"] = json.dumps([(d.start, d.end, d.is_kept) for d in self.details])
        stored = {key: str(value) for key, value in metadata.items() if value is not None}
        return {"fidelity": "", "truncation_fidelity": ""} | stored

    def to_bytes(self) -> bytes:
        """Return the safetensors file. Equal soft prompts give equal bytes."""
        header, data = _split_header(safetensors.torch.save(self.tensors, self.get_metadata()))
        # safetensors writes the metadata in hash order, which differs between calls.
        encoded = json.dumps(header, sort_keys=True, separators=(",", ":")).encode()
        encoded += b" " * (-len(encoded) % 8)
        return len(encoded).to_bytes(8, "little") + encoded + data

    @property
    def content_hash(self) -> str:
        """The SHA-256 of `to_bytes()`."""
        return hashlib.sha256(self.to_bytes()).hexdigest()

    @validate_argument_types
    def save(self, path: str | os.PathLike[str]) -> None:
        write_file_atomically(Path(path), [self.to_bytes()])

    @classmethod
    @validate_argument_types
    def from_bytes(cls, content: bytes) -> "SoftPrompt":
        with _translate_read_errors("The stored file"):
            tensors = safetensors.torch.load(content)  # which does not return the metadata
            return cls._from_metadata(_split_header(content)[0]["__metadata__"], tensors)

    @classmethod
    @validate_argument_types
    def load(cls, path: str | os.PathLike[str]) -> "SoftPrompt":
        """Read ppc's file, or a PEFT prompt-tuning adapter's directory, file or ZIP archive."""
        with _translate_read_errors((path := Path(path)).name):
            if is_adapter_path(path):
                return cls._from_adapter(path)
            with safetensors.safe_open(path, "pt") as file:
                if TENSOR_NAME in (names := file.keys()) or path.name.startswith("adapter_model"):
                    return cls._from_adapter(path)
                tensors = {name: file.get_tensor(name) for name in names}
                return cls._from_metadata(file.metadata() or {}, tensors)

    @classmethod
    def _from_adapter(cls, path: Path) -> "SoftPrompt":
        adapter = read_adapter(path)
        metadata = _split_header(adapter.weights_file)[0].get("__metadata__") or {}
        if "model_fingerprint" in metadata:  # ppc's export, after any chat template's prefix
            embeddings = adapter.embeddings[-int(metadata["n"]) :]
            return cls._from_metadata(metadata, {"embeddings": embeddings})
        if adapter.has_template_prefix:
            raise InputError("An earlier ppc exported it. Use the soft prompt's own file.")
        tensors = _copy_tensors({"embeddings": adapter.embeddings})
        n, ends_in_space = len(adapter.embeddings), adapter.initial_text[-1:].isspace()
        fields = "embedding", tensors, adapter.model_name, "", n
        soft = cls(*fields, placement="adapter", ends_in_space=ends_in_space)
        _validate_stored_fields(soft)
        return soft

    @classmethod
    def _from_metadata(cls, metadata: dict[str, str], tensors: dict[str, Tensor]) -> "SoftPrompt":
        _validate_version(metadata)
        fields: dict[str, Any] = {name: metadata[name] for name in TEXT_FIELDS}
        fields |= {name: _parse_optional_float(metadata.get(name)) for name in MEASUREMENT_RANGES}
        ends_in_space = metadata.get("ends_in_space", "False")
        validate_choice("ends_in_space", ends_in_space, ["True", "False"])
        soft = cls(
            tensors=_copy_tensors(tensors),
            next_position=int(metadata["next_position"]),
            chunk_count=int(metadata.get("pieces", 1)),
            ends_in_space=ends_in_space == "True",
            details=_parse_details(metadata.get("details", ""), metadata["source_text"]),
            **fields,
        )
        _validate_stored_fields(soft)
        return soft


def _validate_stored_fields(soft: SoftPrompt) -> None:
    """Check each field that a file supplies against its range, the tensors and the source text."""
    is_adapter = soft.placement == "adapter"
    if is_adapter and soft.form != "embedding":
        raise InputError(f"Its placement is adapter, but its form is {soft.form}.")
    if not (
        soft.model.isprintable() and 1 - is_adapter <= len(soft.model) <= MAX_MODEL_NAME_LENGTH
    ):
        raise InputError(f"Its model is {soft.model!r:.40}, which is not a name or a path.")
    if not re.fullmatch("" if is_adapter else "[0-9a-f]{32}", soft.model_fingerprint):
        raise InputError(f"Its model_fingerprint {soft.model_fingerprint!r:.40} is malformed.")
    validation.validate_text("source_text", soft.source_text)
    # A token has at least one byte. A tokenizer may add BOS, and a space before each of the texts.
    source_tokens = 2 * len(soft.source_text.encode()) or MAX_SOURCE_TOKENS
    validate_integer("pieces", soft.chunk_count, 1, source_tokens)
    max_position = soft.n if soft.form == "embedding" else max(soft.n, source_tokens)
    validate_integer(
        "next_position", soft.next_position, soft.n, max_position + MAX_TEMPLATE_TOKENS
    )
    for name, limits in MEASUREMENT_RANGES.items():
        validate_number(name, getattr(soft, name) or 0, *limits)


def _validate_packed_tensors(tensors: dict[str, Tensor]) -> None:
    slot_count, lengths = len(tensors["keys"]), tensors["lengths"]
    # The upper bound comes first, since the sum of larger lengths could overflow.
    if lengths.min() < 0 or lengths.max() > slot_count or lengths.sum() != slot_count:
        raise InputError(f"Its lengths must be at least 0, and add up to its {slot_count:,} keys.")
    if (bias_count := len(tensors.get("biases", tensors["keys"]))) != slot_count:
        raise InputError(f"It has {bias_count:,} biases for {slot_count:,} keys.")


def _validate_adapter_model(adapter_model_name: str, model_name: str) -> None:
    """An adapter has only its model's name, which may be a Hub name, a directory or empty."""
    first, second = (
        re.split(r"[/\\]|--", name.casefold().rstrip("/\\"))
        for name in (adapter_model_name, model_name)
    )
    if adapter_model_name and first[-1] not in second and second[-1] not in first:
        raise InputError(
            f"This adapter was trained on {adapter_model_name}, not {model_name}. Use that model "
            "or, if the weights are the same, set base_model_name_or_path in adapter_config.json."
        )


@contextmanager
def _translate_read_errors(name: str) -> Iterator[None]:
    error_message = f"{name} is damaged, or is not a soft prompt that ppc can read."
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error}.") from None
    except KeyError as error:
        raise InputError(f"{error_message} Its metadata has no {error}.") from None
    except (
        safetensors.SafetensorError,
        *ARCHIVE_ERRORS,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise InputError(f"{error_message} {error!s:.300}") from None


def _split_header(content: bytes) -> tuple[dict[str, dict[str, str]], bytes]:
    """Return the JSON header and the tensor data of a safetensors file."""
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def _validate_version(metadata: dict[str, str]) -> None:
    if (version := metadata["format_version"]) not in FORMAT_VERSIONS.values():
        raise InputError(f"Its format version is {version!r:.20}; upgrade ppc to read it.")
    if version != FORMAT_VERSIONS.get(form := metadata["form"], version):
        raise InputError(f"Its format version is {version}, which does not have the {form} form.")


def _copy_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return CPU copies, which a later change to the source or its mapped file cannot affect."""
    copies = {}
    for name, tensor in tensors.items():
        dtype = torch.int64 if name == "lengths" else torch.float32
        is_numeric = not tensor.is_complex() and tensor.dtype != torch.bool
        if not is_numeric or tensor.is_floating_point() != dtype.is_floating_point:
            raise InputError(f"Its {name!r:.40} holds {tensor.dtype} values, and not {dtype}.")
        copies[name] = tensor.detach().to("cpu", dtype, copy=True).contiguous()
    return copies


def _parse_optional_float(text: str | None) -> float | None:
    return float(text) if text and not math.isnan(float(text)) else None


def _parse_details(value: str, source_text: str) -> list[Detail] | None:
    match json.loads(value or "null"):
        case None:
            return None
        case list(spans):
            return [_parse_detail(span, source_text) for span in spans]
    raise ValueError("Its details are not a list.")


def _parse_detail(span: object, source_text: str) -> Detail:
    match span:
        case [int(start), int(end), bool(is_kept)] if 0 <= start < end <= len(source_text):
            return Detail(source_text[start:end], start, end, is_kept)
    raise ValueError(f"Its detail {span!r:.40} is not a span of source_text.")
