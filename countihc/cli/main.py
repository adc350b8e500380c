"""The `countihc` command."""

import argparse
import errno
import re
import sys
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

from countihc import __version__
from countihc.cli.summary import summarize_results
from countihc.errors import InputError
from countihc.io.events import configure_logging
from countihc.io.output_directory import RUN_PLAN_PATH
from countihc.orchestration.launcher import DRY_RUN_FLAGS, run_workflow

SETTINGS_OPTION: dict[str, Any] = {
    "type": Path,
    "action": "append",
    "default": [],
    "metavar": "FILE",
    "help": "settings, as YAML; of several, a later one overrides an earlier",
}
COHORT_OPTIONS = ("marker", "mpp", "model", "population", "threshold")
PARTIAL_RUN_FLAGS = {"--until", "-U", "--omit-from", "-O"}
IMPORT_FORMATS = ("bcdata", "deepliif", "pathonet", "monuseg", "masks", "lynsec")


def _parse_positive_int(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError("must be a whole number above 0")
    return int(text)


def _parse_port(text: str) -> int:
    if not text.isdigit() or int(text) > 65535:
        raise argparse.ArgumentTypeError("must be a whole number up to 65535")
    return int(text)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="countihc", description="Ki67 and PD-L1 scores for cohorts of slides.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(
        name: str, run: Callable[[argparse.Namespace], int], *, workflow: bool = True
    ) -> argparse.ArgumentParser:
        epilog = "Arguments after -- go to Snakemake, as in: -- --profile slurm" if workflow else None
        subparser = commands.add_parser(name, help=run.__doc__, description=run.__doc__, epilog=epilog)
        subparser.set_defaults(run=run)
        if name not in ("import", "view", "update"):
            subparser.add_argument(
                "--marker", help="ki67, ki67_net, pdl1, her2, er, pr, he, or your own; the sheet's comes first"
            )
        if workflow:
            subparser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the results folder")
            subparser.add_argument("--cores", type=_parse_positive_int, help="by default, all")
            subparser.add_argument("--settings", **SETTINGS_OPTION)
        return subparser

    score, calibrate, check, train, evaluate = (
        add_command("score", _run_score),
        add_command("calibrate", _run_calibrate),
        add_command("check", _run_check, workflow=False),
        add_command("train", _run_train),
        add_command("evaluate", _run_evaluate),
    )
    for subparser in (score, check):
        subparser.add_argument(
            "inputs", nargs="+", metavar="INPUT", help="a slide sheet, a folder, or slide and image files"
        )
        subparser.add_argument("--threshold", type=float, metavar="OD", help="the least DAB of a positive cell")
    for subparser in (score, calibrate):
        subparser.add_argument(
            "--recount", action="store_true", default=None, help="replace an earlier release's or model's results"
        )
        subparser.add_argument(
            "--reset", action="store_true", default=None, help="forget the settings and options of earlier runs"
        )
    score.add_argument(
        "--only", action="store_true", default=None, help="drop the slides of earlier runs that no INPUT lists"
    )
    calibrate.add_argument("sheet", type=Path, help="a slide sheet with `reference` scores, or a label sheet")
    for subparser in (score, calibrate, check):
        subparser.add_argument("--mpp", type=float, help="microns per pixel, for the files that state none")
        subparser.add_argument("--population", help="which nuclei are scored: tumour, by default, or all")
    for subparser in (score, calibrate, check, evaluate):
        subparser.add_argument("--model", metavar="NAME|PATH", help="by default, the marker's")
    for subparser in (train, evaluate):
        subparser.add_argument("labels", nargs="+", type=Path, metavar="LABELS.csv")
    check.add_argument("--settings", **SETTINGS_OPTION)
    check.add_argument("--grids", type=Path, metavar="DIR", help="a new folder for a picture of each TMA's grid")
    train.add_argument("--from", dest="start_from", metavar="MODEL", help="fine-tune this model")
    train.add_argument("--steps", type=_parse_positive_int, help="by default 1,000 with --from, and 6,000 without")
    evaluate.add_argument("--split", choices=["train", "val", "test"], type=str.lower, help="by default, every row")
    evaluate.add_argument("--by", nargs="+", default=[], metavar="COLUMN", help="also report by these columns")
    importer = add_command("import", _run_import, workflow=False)
    importer.add_argument("format", choices=IMPORT_FORMATS)
    importer.add_argument("folder", type=Path)
    importer.add_argument("--mpp", type=float, required=True, help="the images' microns per pixel")
    importer.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder for labels.csv")
    view = add_command("view", _run_view, workflow=False)
    update = add_command("update", _run_update, workflow=False)
    for subparser in (view, update):
        subparser.add_argument("out", type=Path, metavar="DIR", help="the results folder of `countihc score`")
    view.add_argument("--port", type=_parse_port, default=0, help="by default, any that is free")
    view.add_argument("--no-browser", action="store_true", help="only print the address")
    update.add_argument("--cores", type=_parse_positive_int, help="by default, all")
    return parser


def _get_provided_options(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _read_settings(path: Path) -> dict[str, Any]:
    import yaml

    try:
        return dict(yaml.safe_load(path.read_bytes()) or {})
    except (OSError, yaml.YAMLError, ValueError, TypeError) as error:
        raise InputError(f"{path} cannot be read as settings: {error}") from None


def _run_target(target: str, config: dict[str, Any], args: argparse.Namespace) -> int:
    # Snakemake's own error for a wrong or empty file is a traceback.
    settings = [path for path in args.settings if _read_settings(path)]
    return run_workflow(
        target,
        config,
        results=args.out,
        cores=args.cores,
        settings_files=settings,
        snakemake_arguments=args.snakemake_arguments,
    )


def _is_complete_run(args: argparse.Namespace) -> bool:
    """Return whether `args` let Snakemake run every job. If not, the results on disk may be an earlier run's."""
    return not (DRY_RUN_FLAGS | PARTIAL_RUN_FLAGS) & set(args.snakemake_arguments)


def _run_score(args: argparse.Namespace) -> int:
    """Score a cohort."""
    slides = [str(Path(name).absolute()) for name in args.inputs]
    table = args.out / "slides.csv"
    previous_content = table.read_bytes() if table.is_file() else None
    status = _run_target(
        "all", {"slides": slides, **_get_provided_options(args, *COHORT_OPTIONS, "recount", "reset", "only")}, args
    )
    # After a failure, a table that has not changed is an earlier run's.
    if table.exists() and (status == 0 or table.read_bytes() != previous_content) and _is_complete_run(args):
        print(*summarize_results(args.out), sep="\n")
    return status


def _run_calibrate(args: argparse.Namespace) -> int:
    """Fit your lab's DAB threshold to its pathologists' scores or marked cells."""
    config = {"slides": [str(args.sheet.absolute())], "calibrate": True}
    status = _run_target(
        "calibrate",
        config | _get_provided_options(args, "marker", "mpp", "model", "population", "recount", "reset"),
        args,
    )
    if not status and _is_complete_run(args):
        print((args.out / "calibration.txt").read_text(encoding="utf-8"), end="")
        print(f"Settings: {args.out / 'settings.yaml'}\nPage:     {args.out / 'calibration.html'}")
    return status


def _run_check(args: argparse.Namespace) -> int:
    """List every problem in a cohort, and show each TMA's grid, before any job runs."""
    from countihc.cli.check import check_cohort
    from countihc.config.settings import load_settings, merge_config

    config = (
        reduce(merge_config, map(_read_settings, args.settings), dict[str, Any]())
        | {"slides": args.inputs}
        | _get_provided_options(args, *COHORT_OPTIONS)
    )
    row_count, result = check_cohort(load_settings(config), grid_directory=args.grids)
    print(*result.grids, *result.problems, f"Slides: {row_count}. Problems: {len(result.problems)}.", sep="\n")
    return 2 if result.problems else 0


def _require_run(out: Path) -> None:
    if not (out / RUN_PLAN_PATH).is_file():
        advice = "score its cohort again with this release" if (out / "slides.parquet").exists() else "give its --out"
        raise InputError(f"{out} holds no run of `countihc score` that can be reviewed: {advice}.")


def _run_view(args: argparse.Namespace) -> int:
    """Inspect, correct and sign a cohort's results in the browser."""
    _require_run(args.out)
    from countihc.viewer.server import serve_viewer

    out = args.out.absolute()
    update = [sys.executable, "-P", "-m", "countihc", "update", str(out), "--cores", "1"]
    serve_viewer(out, port=args.port, open_browser=not args.no_browser, update_command=update)
    return 0


def _run_update(args: argparse.Namespace) -> int:
    """Bring the tables up to date with what was done in the viewer. It counts no slide anew."""
    _require_run(args.out)
    # The cohort is the last run's. Any `slides` keeps the workflow from simulating one.
    config = {"update": True, "slides": [RUN_PLAN_PATH]}
    status = run_workflow(
        "all",
        config,
        results=args.out,
        cores=args.cores,
        settings_files=[],
        snakemake_arguments=args.snakemake_arguments,
    )
    if not status and _is_complete_run(args):
        print("The tables are up to date.")
    return status


def _print_evaluation_summary(directory: Path, status: int, args: argparse.Namespace) -> bool:
    if status or not _is_complete_run(args) or not (directory / "summary.txt").exists():
        return False
    print((directory / "summary.txt").read_text(encoding="utf-8") + f"Report: {directory / 'evaluation.html'}")
    return True


def _choose_model_name(args: argparse.Namespace) -> str:
    """Return `model`, or `model-2` and so on if the base model is in the same results directory."""
    from countihc.models.card import find_model

    parent = find_model(args.start_from).resolve() if args.start_from else None
    if parent and parent.parent == (args.out / "models").resolve():
        numbered = re.fullmatch(r"model-(\d+)", parent.name)
        return f"model-{int(numbered[1]) + 1 if numbered else 2}"
    return "model"


def _run_train(args: argparse.Namespace) -> int:
    """Train or fine-tune a model on marked cells."""
    name = _choose_model_name(args)
    recipe = {
        "name": name,
        "labels": [str(path.absolute()) for path in args.labels],
        **_get_provided_options(args, "marker", "start_from"),
    }
    status = _run_target("train", {"train": recipe | ({"finetune": {"steps": args.steps}} if args.steps else {})}, args)
    if _print_evaluation_summary(args.out / "evaluation" / name, status, args):
        print(f"Model:  {args.out / 'models' / name}")
    return status


def _run_evaluate(args: argparse.Namespace) -> int:
    """Measure a model against marked cells."""
    evaluation = {"labels": [str(path.absolute()) for path in args.labels], "split": args.split, "by": args.by}
    status = _run_target("validate", {"evaluate": evaluation, **_get_provided_options(args, "marker", "model")}, args)
    _print_evaluation_summary(args.out, status, args)
    return status


def _run_import(args: argparse.Namespace) -> int:
    """Turn a public label set into a labels.csv."""
    from countihc.datasets.importers import import_labels

    image_count = import_labels(args.format, args.folder, mpp=args.mpp, output_directory=args.out)
    print(f"Images: {image_count}. Labels: {args.out / 'labels.csv'}")
    return 0


def main(arguments: list[str] | None = None) -> int:
    """Run `arguments`. Return 0 if every slide has its row, 1 if a rerun may help, and 2 for invalid input."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    configure_logging()
    argv = sys.argv[1:] if arguments is None else arguments
    separator_index = argv.index("--") if "--" in argv else len(argv)
    args = _build_parser().parse_args(
        argv[:separator_index], argparse.Namespace(snakemake_arguments=argv[separator_index + 1 :])
    )
    try:
        return int(args.run(args))
    except (InputError, OSError) as error:
        is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        print(f"countihc: {'The disk is full: ' * is_full}{error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("countihc: stopped. The same command goes on from here.", file=sys.stderr)
        return 130
