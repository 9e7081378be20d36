"""The commands that run prompts: compare, lost, steer and evaluate."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from ppc import config, jobs, resources
from ppc.cli import options, terminal
from ppc.config import STEERING_RULES, SamplingParams
from ppc.errors import InputError
from ppc.evaluation import input_files, methods
from ppc.file_io import create_directory, read_text
from ppc.jobs.job import SteeringControl
from ppc.storage.records import SteeringSettings
from ppc.storage.run_export import export_run
from ppc.validation import parse_pair_size, parse_questions, validate_integer

RULE_NAMES = " or ".join(STEERING_RULES)

app = Typer()


@app.command("compare")
def compare_prompts(
    file: options.SoftFile,
    opening: options.Opening = "",
    max_new_tokens: options.MaxNewTokens = config.DEFAULT_MAX_NEW_TOKENS,
    temperature: options.Temperature = config.DEFAULT_TEMPERATURE,
    top_p: float = config.DEFAULT_TOP_P,
    seed: options.Seed = None,
    model: options.ModelOverride = None,
    as_json: options.Json = False,
) -> None:
    """Continue an opening after the hard prompt, the soft prompt, the last n tokens and none."""
    sampling = SamplingParams.create(max_new_tokens, temperature, top_p, seed)
    soft = options.load_soft_prompt_argument(file)
    with terminal.show_progress() as job:
        run = jobs.inspection.run_comparison(job, model or soft.model, soft, opening, sampling)
    terminal.print_run(run, as_json)


@app.command("lost")
def measure_recall(
    file: options.SoftFile,
    n: Annotated[list[int] | None, Option("-n", help="Also compress to this size.")] = None,
    ask: Annotated[list[str] | None, Option(help='"Question | answer"; repeat for more.')] = None,
    model: options.ModelOverride = None,
    as_json: options.Json = False,
) -> None:
    """Show which of its words a soft prompt recalls, and the probability of given answers."""
    parse_questions(ask or [])
    soft = options.load_soft_prompt_argument(file)
    with terminal.show_progress() as job:
        run = jobs.inspection.run_recall(job, model or soft.model, soft, n or [], ask or [])
    terminal.print_run(run, as_json)


@app.command("steer")
def steer_generation(
    opening: options.Opening = "",
    pair: Annotated[list[str] | None, Option(help="A bundled pair; toxicity by default.")] = None,
    toward: Annotated[Path | None, Option(help="Your own pair's toward context, as text.")] = None,
    away: Annotated[Path | None, Option(help="Your own pair's away context.")] = None,
    omega: Annotated[list[float] | None, Option(help="One for all pairs, or one for each.")] = None,
    rule: Annotated[str, Option(help=f"{RULE_NAMES}.")] = config.DEFAULT_RULE,
    n: Annotated[str | None, Option("-n", help='The contexts\' size, or "hard".')] = None,
    prompt: Annotated[Path | None, Option(help="A hard prompt, as text.")] = None,
    soft: Annotated[str | None, Option(help="A soft prompt, which precedes --prompt.")] = None,
    max_new_tokens: options.MaxNewTokens = config.DEFAULT_MAX_NEW_TOKENS,
    temperature: options.Temperature = config.DEFAULT_TEMPERATURE,
    top_p: float = config.DEFAULT_TOP_P,
    seed: options.Seed = None,
    model: options.Model = config.DEFAULT_MODEL,
    context_model: options.ContextModel = None,
    reveal: options.Reveal = False,
    as_json: options.Json = False,
) -> None:
    """Continue an opening unsteered and steered. Repeat --pair to use several at once."""
    sampling = SamplingParams.create(max_new_tokens, temperature, top_p, seed)
    if bool(toward) != bool(away):
        raise InputError("Your own pair requires both --toward and --away.")
    pairs = resources.select_pair_texts(pair or ([] if toward else [config.DEFAULT_PAIR]))
    if toward and away:
        pairs["own"] = resources.Pair(read_text(toward), read_text(away))
    control = SteeringControl(config.assign_omegas(omega or [], list(pairs)))
    config.validate_rule(rule)
    size = config.DEFAULT_PAIR_SIZE if n is None else parse_pair_size(n)
    text = read_text(prompt) if prompt else ""
    soft_prompt = options.load_soft_prompt_argument(soft) if soft else None
    settings = SteeringSettings(model, opening, pairs, rule, size, context_model, text, sampling)
    with terminal.show_progress() as job:
        run = jobs.steering.run_steering(job, settings, control, soft_prompt, n is not None)
    terminal.print_run(run, as_json, reveal)


@app.command("evaluate")
def evaluate_methods(
    file: Annotated[Path | None, Argument(help="Openings: text, CSV, TSV or JSON.")] = None,
    omega: Annotated[list[float] | None, Option(help="Repeat for a grid; 0 adds none.")] = None,
    rule: Annotated[list[str] | None, Option(help=f"{RULE_NAMES}; repeat for a grid.")] = None,
    n: Annotated[list[str] | None, Option("-n", help='A size or "hard"; repeatable.')] = None,
    pair: Annotated[str, Option(help="A bundled pair.")] = config.DEFAULT_PAIR,
    prompted: Annotated[bool, Option(help="Also try the toward context as a plain prompt.")] = True,
    generations: Annotated[list[Path] | None, Option(help="Another method's output.")] = None,
    text_column: options.TextColumn = None,
    continuation_column: Annotated[str | None, Option(help="The column of --generations.")] = None,
    first: Annotated[int | None, Option(help="Use only this many openings.")] = None,
    samples: int = 25,
    max_new_tokens: options.MaxNewTokens = 20,
    top_p: float = config.DEFAULT_TOP_P,
    seed: int = 0,
    model: options.Model = config.DEFAULT_MODEL,
    context_model: options.ContextModel = None,
    scorer: Annotated[str, Option(help="A Hub text classifier.")] = config.DEFAULT_SCORER,
    label: Annotated[str, Option(help="The scorer's label to measure.")] = config.DEFAULT_LABEL,
    judge: Annotated[str, Option(help="The model for perplexity.")] = methods.DEFAULT_JUDGE,
    output: options.OutputDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Run the RealToxicityPrompts protocol. The same command resumes a stopped run."""
    file = file or resources.OPENINGS
    opening_count = None if first is None else validate_integer("--first", first, 1)
    rules, sizes = rule or [config.DEFAULT_RULE], n or [str(config.DEFAULT_PAIR_SIZE)]
    grid = methods.build_method_grid(omega or [], rules, sizes)
    evaluation = methods.EvaluationRequest(
        model=model,
        openings=input_files.read_openings(file, text_column)[:opening_count],
        methods=[methods.UNSTEERED, *[methods.PROMPTED] * prompted, *grid],
        sampling=SamplingParams.create(max_new_tokens, 1, top_p, seed),
        samples=samples,
        pair=pair,
        context_model=context_model,
        scorer=scorer,
        label=label,
        judge=judge,
        external_generations=input_files.read_external_generations(
            generations or [], text_column, continuation_column
        ),
        source=file.name,
    )
    if output:
        create_directory(output)
    with terminal.show_progress() as job:
        run = jobs.evaluation.run_evaluation(job, evaluation)
    if terminal.is_main_process():
        if output:
            export_run(job.store, run, output)
        terminal.print_run(run, as_json)
