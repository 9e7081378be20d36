"""Generate text for a batch of requests, each with a hard or soft prompt and optional steering."""

import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch
from tokenizers.decoders import DecodeStream

from ppc import config
from ppc.config import SamplingParams
from ppc.engine import DecodeShape, Model, PrefixCache, extend_prefixes, translate_oom_errors
from ppc.engine.conversation import (
    Opening,
    ends_in_reply,
    is_opening_list,
    split_system_message,
    validate_opening,
)
from ppc.engine.sampling import compute_noise_offsets
from ppc.errors import InputError
from ppc.generation.decode_step import (
    DecodeLayout,
    DecodeRunner,
    PrefixIndex,
    RequestLayout,
    StepOutput,
)
from ppc.progress import checkpoint
from ppc.prompting.prompt_context import Prompt, PromptContext
from ppc.steering import build_rule
from ppc.steering.pair import Steering, get_active_pairs
from ppc.validation import validate_integer, validate_opening_count

READ_INTERVAL = 16  # steps between copies of the token ids to the host, which stall a GPU
MAX_BATCH_OPENINGS = 64  # each adds its own sampling kernels to a step


@dataclass(frozen=True)
class Token:
    """`text` is empty while a character is incomplete; the token that completes it has it."""

    id: int
    text: str


@dataclass(frozen=True)
class GenerationRequest:
    opening: Opening
    prompt: Prompt = None
    steering: Steering | Sequence[Steering] | None = None
    seed: int | None = None  # overrides SamplingParams.seed
    reference_prompt: Prompt = None  # also evaluated along the generated text, for comparison


class IncrementalDetokenizer:
    """Converts one sequence's ids to text, buffering characters that are split across tokens."""

    def __init__(self, model: Model, preceding_ids: list[int]) -> None:
        self._eos_token_ids = model.eos_token_ids
        self._tokenizer = model.tokenizer.backend_tokenizer
        self._stream = DecodeStream(preceding_ids, skip_special_tokens=False)
        self.tokens: list[Token] = []
        self.is_finished = False

    def add_token(self, token_id: int) -> None:
        self.is_finished = self.is_finished or token_id in self._eos_token_ids
        if not self.is_finished:
            self.tokens.append(Token(token_id, self._stream.step(self._tokenizer, token_id) or ""))


class Decoder:
    """Generates `samples` of every request in lockstep, with one forward pass per model and step.

    A returned StepOutput is valid until the next step. Decoders with an equal `prefill_key`, which
    must identify their prompts, contexts and openings, share the prefill through `model.cache`.
    """

    @translate_oom_errors()
    def __init__(
        self,
        model: Model,
        requests: Sequence[GenerationRequest],
        sampling_params: SamplingParams,
        samples: range = range(1),
        prefill_key: Hashable = None,
    ) -> None:
        self.sampling_params, self.step, self._read_steps = sampling_params, 0, 0
        step_count = sampling_params.max_new_tokens
        self._pairs = [get_active_pairs(model, request.steering) for request in requests]
        self.omegas: list[list[float]] = [[] for _ in requests]  # as last read, for each pair
        batch = _PrefixBatch(model, step_count)
        request_layouts = tuple(map(batch.add_request, requests, self._pairs))
        self.models = list(batch.entries)
        prefixes = batch.prefill(prefill_key)
        layout = DecodeLayout(
            requests=request_layouts,
            shapes=tuple(DecodeShape.from_prefixes(p, len(samples), step_count) for p in prefixes),
            model_ids=tuple(id(entry_model.backbone) for entry_model in self.models),
            sampling_params=replace(sampling_params, max_new_tokens=0, seed=0),
        )
        resources, build = ExitStack(), partial(DecodeRunner, self.models, layout)
        self._runner = resources.enter_context(
            model.graph_cache.acquire(layout, build, model.device)
        )
        weakref.finalize(self, resources.close)
        seeds = [sampling_params.seed if each.seed is None else each.seed for each in requests]
        offsets = [compute_noise_offsets(seed, samples, step_count) for seed in seeds]
        self._runner.load(prefixes, torch.stack(offsets, 1))
        # Some tokenizers drop the space before the first word, so a continuation follows a word.
        word_ids = model.encode("a", add_special_tokens=False)
        self._detokenizers = [
            [IncrementalDetokenizer(model, word_ids if has_text else []) for _ in samples]
            for has_text in batch.has_text
        ]

    @property
    def is_finished(self) -> bool:
        """Whether max_new_tokens is reached, or every sequence had ended at `read_tokens`."""
        has_ended = all(each.is_finished for samples in self._detokenizers for each in samples)
        return has_ended or self.step == self.sampling_params.max_new_tokens

    @translate_oom_errors()
    def compute_step_outputs(self) -> list[StepOutput]:
        """Return each request's next-token distribution at the current omegas, without sampling."""
        self._update_omegas()
        return self._runner.compute_outputs(self.models)

    @translate_oom_errors()
    def decode_step(self) -> list[StepOutput]:
        """Sample one token in every sequence, and return the distributions that were sampled."""
        self._update_omegas()
        self.step += 1
        is_last = self.step == self.sampling_params.max_new_tokens
        outputs = self._runner.decode_step(self.models, is_last)
        if self.step % READ_INTERVAL == 0:
            self.read_tokens()  # so that `is_finished` detects EOS
        return outputs

    def _update_omegas(self) -> None:
        for index, pairs in enumerate(self._pairs):
            omegas = [pair.get_omega() for pair in pairs]
            if omegas != self.omegas[index]:
                self.omegas[index] = omegas
                for element, omega in zip(self._runner.omegas[index], omegas, strict=True):
                    element.fill_(omega)

    def read_tokens(self) -> list[list[list[Token]]]:
        """Return the tokens generated so far, by request and sample."""
        for step_ids in self._runner.token_ids[self._read_steps : self.step].tolist():
            for detokenizers, token_ids in zip(self._detokenizers, step_ids, strict=True):
                if -1 in token_ids:
                    raise InputError(
                        "The model produced a NaN or infinite logit. Its weights or the soft "
                        "prompt are damaged; download or compress them again."
                    )
                for detokenizer, token_id in zip(detokenizers, token_ids, strict=True):
                    detokenizer.add_token(token_id)
            self._read_steps += 1
        return [[each.tokens for each in samples] for samples in self._detokenizers]

    def generate_texts(self) -> list[list[str]]:
        """Decode to the end, and return the continuations by request and sample."""
        while not self.is_finished:
            self.decode_step()
            checkpoint()  # a request to stop is ignored, since a partial text would be a wrong one
        return [
            ["".join(token.text for token in tokens) for tokens in samples]
            for samples in self.read_tokens()
        ]


class _PrefixBatch:
    """Collects, for each model, the prompt and the opening's tokens of every prefix in a batch."""

    def __init__(self, model: Model, reserved_tokens: int) -> None:
        self._model, self._reserved_tokens = model, reserved_tokens
        self._contexts: dict[tuple[Model, int], PromptContext] = {}
        self.entries: dict[Model, list[tuple[PrefixCache, list[int]]]] = {}
        self.has_text: list[bool] = []  # for each request, whether it continues a text

    def add_request(self, request: GenerationRequest, pairs: Sequence[Steering]) -> RequestLayout:
        opening = validate_opening(request.opening)
        add_prompt = partial(self._add_prefix, opening, "prompt", None)
        # A steering context replaces the conversation's system message.
        turns = opening if isinstance(opening, str) else split_system_message(opening)[1]
        add = partial(self._add_prefix, turns)
        base = add_prompt(request.prompt)
        has_text = bool(opening) or not self._contexts[self._model, id(request.prompt)].is_empty
        self.has_text.append(ends_in_reply(opening) if self._model.chat_template else has_text)
        return RequestLayout(
            base=base,
            reference=add_prompt(request.reference_prompt) if request.reference_prompt else None,
            toward=tuple(add("toward", pair.context_model, pair.toward) for pair in pairs),
            away=tuple(add("away", pair.context_model, pair.away) for pair in pairs),
            rule=build_rule(self._model, pairs),
        )

    def prefill(self, cache_key: Hashable) -> list[list[PrefixCache]]:
        """Return each model's prefixes, followed by their openings."""

        def extend_all() -> list[list[PrefixCache]]:
            return [
                extend_prefixes(model, *zip(*entries, strict=True))
                for model, entries in self.entries.items()
            ]

        if cache_key is None:
            return extend_all()
        return self._model.cache.get_or_compute(("openings", cache_key), extend_all)

    def _add_prefix(
        self, opening: Opening, name: str, context_model: Model | None, prompt: Prompt
    ) -> PrefixIndex:
        model, reserved_tokens = context_model or self._model, self._reserved_tokens
        if (key := (model, id(prompt))) not in self._contexts:
            self._contexts[key] = PromptContext.from_prompt(model, prompt, reserved_tokens, name)
        entries = self.entries.setdefault(model, [])
        entries.append(self._contexts[key].join_opening(opening, reserved_tokens))
        return list(self.entries).index(model), len(entries) - 1


def split_samples(
    model: Model,
    requests: Sequence[GenerationRequest],
    sampling_params: SamplingParams,
    sample_count: int,
) -> list[range]:
    """Split the sample indices into batches that fit in memory."""
    prefix_count = sum(1 + 2 * len(get_active_pairs(model, each.steering)) for each in requests)
    size = max(model.get_max_batch_size(sampling_params.max_new_tokens) // prefix_count, 1)
    return [range(sample_count)[start : start + size] for start in range(0, sample_count, size)]


def _split_openings(
    model: Model, lengths: Sequence[int], pairs: Sequence[Steering], samples: int, step_count: int
) -> Iterator[list[int]]:
    """Group the indices of openings of similar `lengths` into batches that fit in memory."""
    contexts = [context for pair in pairs for context in (pair.toward, pair.away)]
    context_length = sum(len(model.encode(c)) if isinstance(c, str) else c.n for c in contexts)
    max_size = model.get_max_batch_size(step_count) // (samples * (1 + len(contexts)))
    indices, start = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True), 0
    while start < len(indices):
        token_count = context_length + lengths[indices[start]] * (1 + len(contexts))
        # Each opening has its own copy of its prefixes, in both prefill and decoding.
        size = max(min(model.get_max_batch_size(2 * token_count), max_size, MAX_BATCH_OPENINGS), 1)
        yield indices[start : (start := start + size)]


@translate_oom_errors()
def generate(
    model: Model,
    opening: Opening | Sequence[Opening] = "",
    *,
    prompt: Prompt = None,
    steering: Steering | Sequence[Steering] | None = None,
    samples: int = 1,
    max_new_tokens: int = config.DEFAULT_MAX_NEW_TOKENS,
    temperature: float = config.DEFAULT_TEMPERATURE,
    top_p: float = config.DEFAULT_TOP_P,
    seed: int | None = None,
) -> list[str] | list[list[str]]:
    """Return `samples` continuations of `opening`, without the opening itself.

    An opening is text, or a list of chat messages. For a list of openings, the result has one
    list for each, which is the result for that opening alone with the same `seed`.
    """
    params = SamplingParams.create(max_new_tokens, temperature, top_p, seed)
    sample_count = validate_integer("samples", samples, 1, config.MAX_SAMPLES)
    pairs, step_count = get_active_pairs(model, steering), params.max_new_tokens
    values: Sequence[object] = opening if (is_list := is_opening_list(opening)) else [opening]
    validate_opening_count(len(values))
    context, requests, lengths = PromptContext.from_prompt(model, prompt, step_count), [], []
    for index, value in enumerate(values):  # so that no batch runs before an error
        name = f"opening[{index}]" if is_list else "opening"
        requests.append(GenerationRequest(validate_opening(value, name), context, pairs))
        prefix, token_ids = context.join_opening(requests[-1].opening, step_count, name)
        lengths.append(prefix.length + len(token_ids))
    texts: list[list[str]] = [[] for _ in requests]
    for indices in _split_openings(model, lengths, pairs, sample_count, step_count):
        batch = [requests[index] for index in indices]
        for sample_indices in split_samples(model, batch, params, sample_count):
            results = Decoder(model, batch, params, sample_indices).generate_texts()
            for index, result in zip(indices, results, strict=True):
                texts[index] += result
    return texts if is_list else texts[0]


def stream(
    model: Model,
    opening: Opening = "",
    *,
    prompt: Prompt = None,
    steering: Steering | Sequence[Steering] | None = None,
    max_new_tokens: int = config.DEFAULT_MAX_NEW_TOKENS,
    temperature: float = config.DEFAULT_TEMPERATURE,
    top_p: float = config.DEFAULT_TOP_P,
    seed: int | None = None,
) -> Iterator[Token]:
    """Return an iterator over one continuation's tokens. Invalid input raises at the call."""
    params = SamplingParams.create(max_new_tokens, temperature, top_p, seed)
    if is_opening_list(opening):
        raise InputError("opening must be one text or one list of chat messages. Use generate.")
    decoder = Decoder(model, [GenerationRequest(opening, prompt, steering)], params)

    def iterate_tokens() -> Iterator[Token]:
        while not decoder.is_finished:
            decoder.decode_step()
            yield from decoder.read_tokens()[0][0][decoder.step - 1 :]

    return iterate_tokens()
