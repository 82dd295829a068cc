"""The commands that lead from records to trained models."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..process_state import tune_memory
from .options import OutFolder, Source, console, named_value, with_data_flags


def demo(out: OutFolder = Path("gloc-demo")) -> None:
    """Simulate a hospital, train on it for a few minutes, and show one cited answer."""
    from ..evaluation.reports.case_page import print_case
    from ..evaluation.reports.terminal import print_results
    from ..inference.explain import CaseExplainer
    from ..inference.loading import load_pipeline
    from ..training.runner.demo import TASK, pick_case, run_demo

    tune_memory()
    dataset = run_demo(out).dataset
    print_results(console, out)
    case = pick_case(out)
    console.print()
    explainer = CaseExplainer(load_pipeline(out), dataset)
    print_case(console, **explainer.explain(case["subject_id"], {"task": TASK}, case["prediction_time"]))
    command = shlex.join(["gloc", "serve", str(out), str(out / "data")])
    console.print(f"\nTo explore its patients in the browser: {command}", markup=False, soft_wrap=True)


@with_data_flags
def run(
    source: Source,
    out: OutFolder,
    recipe: Annotated[str | None, Option(help="A name or a YAML file. By default the run's own, or cpu.")] = None,
    overrides: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Such as grpo.beta=0.1.")] = None,
    until: Annotated[str, Option(metavar="STAGE", help="Stop after this stage.")] = "evaluation",
    parent: Annotated[str | None, Option("--from", metavar="MODEL", help="Fine-tune this checkpoint.")] = None,
    folds: Annotated[int | None, Option(metavar="K", help="Cross-validate by patient, with K models.")] = None,
    comparator: Annotated[
        list[str] | None, Option(metavar="NAME=FILE_OR_COLUMN", help="An existing score to compare with.")
    ] = None,
    *,
    data: dict[str, Any],
) -> None:
    """Run every stage, then evaluate. Run again, it resumes, and redoes only what a changed setting affects."""
    from ..training.recipe import load_recipe, recipe_of_run, run_flags

    flags = run_flags(parent, folds, dict(named_value(pair, "score") for pair in comparator or []))
    settings = load_recipe(recipe or recipe_of_run(out), overrides or [], flags | {"data": data})

    from ..evaluation.reports.terminal import print_results
    from ..training.runner.launch import use_all_gpus
    from ..training.runner.run import run_recipe

    use_all_gpus(settings)
    tune_memory()
    run_recipe(source, out, settings, until)
    if until == "evaluation":
        print_results(console, out)


def phenotype(
    source: Source,
    out: OutFolder,
    cohort: Annotated[list[str] | None, Option(metavar="NAME=CODE,CODE", help="A class of your own.")] = None,
    compare: Annotated[bool, Option("--compare", help="Train all four models of the paper.")] = False,
    ccsr: Annotated[Path | None, Option(help="AHRQ's full CCSR mapping, as CSV.")] = None,
    hierarchy: Annotated[list[Path] | None, Option(help="Further parents and titles of codes.")] = None,
    config: Annotated[Path | None, Option(help="A YAML file of settings.")] = None,
    overrides: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="As codes.max_depth=3.")] = None,
) -> None:
    """Train H-BERT on code hierarchies, and write its scores, patient embeddings and a plot of cohorts."""
    from ..training.hbert.settings import load_settings

    settings = load_settings(config, overrides or [], cohort or [], ccsr, hierarchy or [], compare)

    from ..evaluation.reports.phenotype_report import print_phenotype_results
    from ..training.hbert.plan import run_phenotyping

    tune_memory()
    run_phenotyping(source, out, settings)
    print_phenotype_results(console, out)


def summarize(
    runs: Annotated[list[Path], Argument(help="Finished runs on the same held-out cases.")],
    out: Annotated[Path | None, Option(help="Also write every figure to this .json file.")] = None,
) -> None:
    """Give the mean and SD of the results of several runs, such as one recipe with several seeds."""
    from ..evaluation.seeds import print_summary, summarize_runs, write_summary

    rows = summarize_runs(runs)
    if out:
        write_summary(out, rows)
    print_summary(console, rows)
