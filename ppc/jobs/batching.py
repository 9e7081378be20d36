"""Decode the previews of several visitors in one batch.

On a CPU, a decode step mostly waits for the weights, so more rows cost little. A job that takes a
step also takes one for the others. Each step runs as a greenlet up to its next call of a model, and
those calls are concatenated. Every decoder keeps its own cache, and attends to it separately.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from ppc.engine import Model
from ppc.generation.decoder import Decoder
from ppc.jobs.job import Job

MAX_BATCH_SIZE = 8  # decoders; a larger batch would delay a new job's first token


@dataclass(eq=False)
class _Member:
    step: Callable[[], None]
    is_ready: Callable[[], bool]
    error: Exception | None = None  # raised in the member's own job


_members: defaultdict[Model, list[_Member]] = defaultdict(list)  # of the compute thread


class _DeferredModel:
    """A model whose forward passes are computed by `_run_steps`."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def compute_hidden_states(self, *arguments: Any) -> Tensor:
        return self._defer_call(_compute_hidden_states, arguments)

    def compute_log_probs(self, *arguments: Any) -> Tensor:
        return self._defer_call(_compute_log_probs, arguments)

    def _defer_call(self, function: Callable[..., Any], arguments: tuple) -> Tensor:
        if isinstance(step := getcurrent(), _Step) and step.parent is not None:
            return step.parent.switch((function, self._model), arguments)
        return function(self._model, *zip(arguments))[0]


class _Step(greenlet):
    pass


def _compute_hidden_states(
    model: Model, embeddings: tuple[Tensor], positions: tuple[Tensor], attends: tuple[Any]
) -> tuple[Tensor, ...]:
    def attend(layer: object, *states: Tensor) -> Tensor:
        parts = zip(attends, *(each.split(sizes) for each in states), strict=True)
        return torch.cat([function(layer, *own_states) for function, *own_states in parts])

    sizes = list(map(len, embeddings))
    inputs = torch.cat(embeddings), torch.cat(positions)
    return model.compute_hidden_states(*inputs, attend).split(sizes)


def _compute_log_probs(model: Model, hidden_states: tuple[Tensor]) -> tuple[Tensor, ...]:
    return model.compute_log_probs(torch.cat(hidden_states)).split(list(map(len, hidden_states)))


@torch.no_grad()  # so that the steps, which interleave, all restore one grad mode
def _run_steps(members: list[_Member]) -> None:
    results: dict[tuple[_Member, _Step], Any] = {(x, _Step(x.step)): None for x in members}
    while results:
        calls = defaultdict[Any, dict[Any, tuple]](dict)
        for (member, step), result in results.items():
            try:
                if call := step.switch() if result is None else step.switch(result):
                    calls[call[0]][member, step] = call[1]
            except Exception as error:
                member.error = error
        results = {}
        for (function, model), arguments in calls.items():
            try:
                outputs = function(model, *zip(*arguments.values(), strict=True))
                results |= zip(arguments, outputs, strict=True)
            except Exception as error:
                for member, step in arguments:
                    member.error = error
                    step.throw()


@contextmanager
def join_batch(
    job: Job, decoder: Decoder, step: Callable[[], None], is_due: Callable[[], bool] = lambda: True
) -> Iterator[Callable[[], None]]:
    """Yield a function that calls `step`, which decodes one sample and has no checkpoint.

    While `is_due`, other previews on the model call `step` too, between this job's checkpoints.
    """

    def is_ready() -> bool:
        return not (decoder.is_finished or job.is_cancelled or member.error) and is_due()

    def run_step() -> None:
        if not (decoder.is_finished or member.error):
            others = [each for each in _members[model] if each is not member and each.is_ready()]
            _run_steps([member, *others][:MAX_BATCH_SIZE])
        if member.error:
            raise member.error

    model, member = decoder.models[0], _Member(step, is_ready)
    if not job.is_preview or model.device.type != "cpu":  # a GPU replays a captured graph instead
        yield step
        return
    decoder.models = [cast(Model, _DeferredModel(each)) for each in decoder.models]
    _members[model].append(member)
    try:
        yield run_step
    finally:
        _members[model].remove(member)
        if not _members[model]:
            del _members[model]
    if member.error:  # from the decoder's last step
        raise member.error
