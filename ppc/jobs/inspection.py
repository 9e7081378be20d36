"""The comparison, check and recall jobs, which show what a soft prompt kept and lost."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from ppc import resources
from ppc.compression.teacher import get_max_prompt_length
from ppc.config import CompressionConfig, SamplingParams
from ppc.engine import Model
from ppc.errors import InputError
from ppc.evaluation.check import check_prompt, validate_checked_prompt
from ppc.evaluation.check_cases import DEFAULT_CHECK_TOKENS, CheckCase, parse_check_cases
from ppc.evaluation.likelihood import what_was_lost
from ppc.generation.decoder import Decoder, GenerationRequest
from ppc.jobs.compression import CompressionRequest
from ppc.jobs.compute import CheckpointIterator, call_on_compute_thread, iterate_on_compute_thread
from ppc.jobs.runner import Execution, JobContext, JobRequest, JobStage, JobUpdate, run_job
from ppc.prompting.prompt_context import Prompt, TruncatedPrompt
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.steering import bundled
from ppc.storage.prompt_library import load_soft_prompt
from ppc.storage.records import (
    CheckResult,
    CheckRun,
    CheckSettings,
    ComparisonResult,
    ComparisonRun,
    ComparisonSettings,
    RecallResults,
    RecallRun,
    RecallSettings,
    Run,
)
from ppc.validation import parse_questions, validate_integer, validate_text


@dataclass(frozen=True)
class ComparisonRequest(JobRequest):
    """Generate after the hard, soft, truncated and empty prompts, with the same sampling noise."""

    soft_prompt: SoftPrompt
    opening: str
    sampling: SamplingParams
    prefilled_prompt: Prompt = None  # the hard prompt's KV cache, to save its prefill

    def create_run(self) -> ComparisonRun:
        soft, opening = self.soft_prompt, validate_text("opening", self.opening)
        if not soft.source_text:
            raise InputError("The soft prompt has no source_text. Use a copy that has its text.")
        settings = ComparisonSettings(soft.source_text, soft.n, soft.form, opening, self.sampling)
        result = ComparisonResult([], [], [], [], [], divergence_index=None, is_chat=False)
        summary = f"{soft.form}, n = {soft.n}, seed {self.sampling.seed}"
        return Run("comparison", self.model, settings, result, summary, {"soft": soft.to_bytes()})

    def get_search_texts(self, run: ComparisonRun) -> list[str]:
        columns = run.result.hard, run.result.soft, run.result.truncated, run.result.none
        return [self.opening, run.settings.text, *map("".join, columns)]

    def execute(self, run: ComparisonRun, model: Model, context: JobContext) -> Execution:
        for done, result in iterate_on_compute_thread(self._iterate_results(model)):
            run = replace(run, result=result)
            if context.control.stopped:
                break
            yield JobUpdate(run, JobStage.GENERATING, done)
        return run

    def _iterate_results(self, model: Model) -> Iterator[tuple[float, ComparisonResult]]:
        soft, opening, max_new_tokens = self.soft_prompt, self.opening, self.sampling.max_new_tokens
        hard: Prompt = self.prefilled_prompt or soft.source_text
        token_limit = None
        if soft.chunk_count > 1:  # the whole text exceeds the context length
            token_limit = min(get_max_prompt_length(model), model.context_length - max_new_tokens)
            token_limit = max(token_limit - len(model.encode(f" {opening}")), 1)
            hard = TruncatedPrompt(soft.source_text, token_limit)
        requests = [
            GenerationRequest(opening, hard),
            GenerationRequest(opening, soft, reference_prompt=hard),
            GenerationRequest(opening, TruncatedPrompt(soft.source_text, soft.n)),
            GenerationRequest(opening),
        ]
        decoder, kl, divergence_index = Decoder(model, requests, self.sampling), [], None
        while not decoder.is_finished:
            output = decoder.decode_step()[1]
            teacher, student = output.reference_log_probs, output.base_log_probs
            assert teacher is not None
            kl.append(max((teacher.exp() * (teacher - student)).sum().item(), 0.0))
            rows = [samples[0] for samples in decoder.read_tokens()]
            if divergence_index is None and rows[0] != rows[1]:
                divergence_index = decoder.step - 1
            texts = [[token.text for token in row] for row in rows]
            columns = texts[0], texts[1], texts[2], texts[3], kl[: len(rows[1])]
            result = ComparisonResult(
                *columns, divergence_index, bool(model.chat_template), token_limit
            )
            yield decoder.step / max_new_tokens, result


@dataclass(frozen=True)
class CheckRequest(JobRequest):
    """Run `cases` after the hard, soft, truncated and empty prompts."""

    soft_prompt: SoftPrompt
    cases: Sequence[CheckCase]
    max_new_tokens: int = DEFAULT_CHECK_TOKENS

    def create_run(self) -> CheckRun:
        soft, input_count = self.soft_prompt, len(parse_check_cases(self.cases))
        validate_checked_prompt(soft)
        token_count = SamplingParams.create(self.max_new_tokens).max_new_tokens
        settings = CheckSettings(soft.source_text, soft.n, soft.form, input_count, token_count)
        files = {"soft": soft.to_bytes()}
        return Run("check", self.model, settings, CheckResult([], {}, {}), files=files)

    def get_search_texts(self, run: CheckRun) -> list[str]:
        return [run.settings.text, *(case.input for case in self.cases)]

    def execute(self, run: CheckRun, model: Model, context: JobContext) -> Execution:
        arguments = check_prompt, model, self.soft_prompt, self.cases
        job = CheckpointIterator(*arguments, max_new_tokens=self.max_new_tokens)
        for report in chain(iterate_on_compute_thread(job), (job.result for _ in range(1))):
            if len(rows := report.rows) > len(run.result.rows):
                summary = f"{sum(row.agrees for row in rows)} of {len(rows)} outputs agree"
                run = replace(run, summary=summary, result=CheckResult(**vars(report)))
            if context.control.stopped:
                break
            yield JobUpdate(run, JobStage.GENERATING, len(rows) / len(self.cases))
        if not run.result.rows:
            yield JobUpdate(run, JobStage.STOPPED, final=True)
            return None
        is_partial = len(run.result.rows) < len(self.cases)
        return replace(run, summary=run.summary + " (stopped)" * is_partial)


@dataclass(frozen=True)
class RecallRequest(JobRequest):
    """Measure the recall of `soft_prompt`, and of its text at each of `other_sizes` that fits."""

    soft_prompt: SoftPrompt
    other_sizes: Sequence[int] = ()
    questions: Sequence[str] = ()

    def create_run(self) -> RecallRun:
        soft, questions = self.soft_prompt, parse_questions(self.questions)
        sizes = sorted({validate_integer("n", n, 1) for n in self.other_sizes} - {soft.n})
        settings = RecallSettings(soft.source_text, soft.n, soft.form, sizes, questions)
        files = {"soft": soft.to_bytes()}
        return Run("probe", self.model, settings, RecallResults([]), files=files)

    def get_search_texts(self, run: RecallRun) -> list[str]:
        return [run.settings.text, *map(" ".join, run.settings.questions)]

    def execute(self, run: RecallRun, model: Model, context: JobContext) -> Execution:
        settings = run.settings

        def add_result(soft: SoftPrompt) -> RecallRun:
            results = [*run.result.by_size, what_was_lost(model, soft, settings.questions)]
            results.sort(key=lambda result: result["n"])
            recalls = ", ".join(f"{each['recall']:.0%} at n = {each['n']}" for each in results)
            return replace(run, summary=f"recall {recalls}", result=RecallResults(results))

        run = call_on_compute_thread(add_result, self.soft_prompt)
        sizes = [n for n in settings.other_sizes if n < len(model.encode_prompt(settings.text))]
        for index, n in enumerate(sizes):
            if not (soft := call_on_compute_thread(self._load_bundled_example, model, n)):
                config = CompressionConfig.create(n, settings.form)
                for update in run_job(
                    CompressionRequest(self.model, settings.text, config), context
                ):
                    done = (index + update.done) / len(sizes)
                    yield JobUpdate(run, f"Compressing to n = {n}", done)
                if context.control.stopped:
                    break
                soft = call_on_compute_thread(load_soft_prompt, update.run)
            run = call_on_compute_thread(add_result, soft)
        return run

    def _load_bundled_example(self, model: Model, n: int) -> SoftPrompt | None:
        names = {text: name for name, text in resources.get_example_texts().items()}
        name = names.get(self.soft_prompt.source_text)
        example = bundled.load_bundled_example(model, name, n) if name else None
        return example if example and example.form == self.soft_prompt.form else None
