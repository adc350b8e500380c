import sys
from functools import cache, partial
from pathlib import Path

sys.path.insert(0, workflow.basedir)

from countihc.config.training import SIMULATED_LABEL_SETS
from countihc.errors import InputError
from countihc.io.events import configure_logging, exit_on_input_error
from countihc.io.output_directory import COHORT_TABLES
from countihc.models.card import MODEL_FILENAMES
from countihc.orchestration.context import WorkflowContext, make_job, remove_empty_logs
from countihc.orchestration.training_plan import OUTPUT_NAMES
from countihc.records.slide_record import OUTPUTS
from countihc.steps.options import format_option
from countihc.steps.runner import format_step_command

configure_logging(send_events=True)

with exit_on_input_error():
    context = WorkflowContext(
        config,
        is_main=workflow.is_main_process,
        settings_files=workflow.config_settings.configfiles,
        is_dry_run=workflow.output_settings.dryrun,
    )

settings, training = context.settings, context.training
RESULTS = Path(settings.results)
SLIDES = RESULTS / "slides"
SLIDE = SLIDES / "{slug}"
LOGS = RESULTS / "logs"
ENV = f"{workflow.basedir}/envs/countihc.yaml"
USES_CONDA = any(method.name == "CONDA" for method in workflow.deployment_settings.deployment_method)
IS_ON_CLUSTER = workflow.resource_settings.nodes is not None or not workflow.is_main_process
STEP_COMMAND = format_step_command("python" if USES_CONDA else sys.executable)
EVALUATION_FILES = ("summary.txt", "images.csv", "images.parquet", "metrics.csv", "metrics.parquet")


wildcard_constraints:
    slug=r"[\w.-]+",
    name=r"[\w.-]+",
    key="[0-9a-f]{12}",
    shard=r"\d+",


# Hooks


def start_run():
    jobs = list(workflow.dag.needrun_jobs())
    rule_names = {job.name for job in jobs}
    with exit_on_input_error():
        context.start_run(rule_names, (output for job in jobs for output in job.output), uses_conda=USES_CONDA)
        context.clear_exports(job.wildcards.slug for job in jobs if job.name == "fields")
        # A gated teacher stops the run before any job, not hours into it.
        training.check_teacher_access({job.wildcards.key for job in jobs if job.name == "embed"})
    if workflow.local_exec and not USES_CONDA:
        context.start_worker_pool(rule_names)


def finish_run():
    remove_empty_logs(log for job in workflow.dag.jobs for log in job.log)


def write_partial_report():
    if any(job.name == "report" for job in workflow.dag.needrun_jobs(exclude_finished=True)):
        context.write_partial_report()


# Reruns. Snakemake cannot detect a corrupt output, and its record of params does not move with the results. Each job
# therefore stores its key and its outputs' hashes, and a job whose stored result does not match is forced to rerun.
# These checks are input functions so that they run while the DAG is built, in a dry run too. They add no input.


def force_rerun(path):
    """Force the job that writes `path`, as `--forcerun` does, without making it a target."""
    workflow.dag.forcefiles.add(str(path))


def check_slide_record(step):
    def check(wildcards):
        plan, slug = get_scoring_plan(), wildcards.slug
        with exit_on_input_error():
            if slug not in plan.run.slides:
                raise InputError(f"No slide has the directory {slug}: see the column `folder` of slides.csv.")
            # Only an explicit target leads here. The job would first delete a result that it may not replace.
            if step not in plan.run.slides[slug].steps:
                raise InputError(
                    f"The step {step} cannot run for {slug}: its file or model is unavailable, or its stored result "
                    "is kept until --recount."
                )
            if workflow.is_main_process and plan.is_stale(step, slug):
                force_rerun(f"{SLIDES}/{slug}/{step}.json")
        return []

    return check


def check_manifest(name, get_job, output):
    """`name` is the manifest's, and `output` is a file of the job's. Both may contain wildcards."""

    def check(wildcards):
        manifest_name, job = name.format_map(wildcards), get_job(wildcards)
        if workflow.is_main_process and context.is_stale(manifest_name, job, RESULTS / output.format_map(wildcards)):
            force_rerun(context.get_manifest_path(manifest_name))
        return []

    return check


# Params. Each of these functions returns its value quoted for the shell, so the commands need no `:q`.


def get_step_command(wildcards):
    """Return the command that runs `countihc/steps/<rule>.py`. As a string, braces in its path would be wildcards."""
    return STEP_COMMAND


def get_slide_option(step, name):
    return lambda wildcards: format_option(get_scoring_plan().get_option(step, wildcards.slug, name))


def get_training_option(name):
    return lambda wildcards: format_option(training.jobs[wildcards.key].options[name])


def get_model_option(name):
    return lambda wildcards: format_option(training.models[wildcards.name].options[name])


def get_validation_option(name):
    return lambda wildcards: format_option(get_validation().options[name])


def get_job_option(get_job):
    return lambda wildcards: format_option(get_job(wildcards).model_dump())


def get_compared_sets(wildcards):
    return format_option(list(settings.compare.sets))


def get_run_key(wildcards):
    return get_scoring_plan().run.key


# The key and version of each job that has a manifest


def get_demo_job(wildcards):
    return make_job("simulate_cohort")


def get_report_job(wildcards):
    get_scoring_plan()
    return context.make_report_job()


def get_calibration_job(wildcards):
    with exit_on_input_error():
        get_scoring_plan()
        return context.make_calibration_job()


def get_evaluation_job(wildcards):
    return training.models[wildcards.name].manifest_job


def get_validation_job(wildcards):
    return get_validation().manifest_job


def get_comparison_job(rule_name, wildcards):
    return context.make_comparison_job(rule_name)


# Scoring inputs


def get_scoring_plan():
    """Return the cohort's plan. With no slides, return the demo's, once the checkpoint has simulated it."""
    demo_sheet = None if context.has_cohort else f"{checkpoints.demo.get().output.cohort}/slides.csv"
    return context.get_scoring_plan(demo_sheet)


def get_step_outputs(step, *names):
    """Request the files `names` of `step`, by default all, unless the plan keeps the stored result of that step."""

    def get_paths(wildcards):
        if step not in get_scoring_plan().run.slides[wildcards.slug].steps:
            return []
        return [f"{SLIDES}/{wildcards.slug}/{name}" for name in names or (*OUTPUTS[step], f"{step}.json")]

    return get_paths


def get_pending_model_files(wildcards):
    """Return the files of a slide's model if this run trains it. Any other model's hash is in the job's key."""
    request = get_scoring_plan().run.slides[wildcards.slug]
    return [request.model / name for name in MODEL_FILENAMES] if request.awaits_training else []


def get_slide_records(wildcards):
    """Return the record of each step that may run. `check_slide_record` verifies the step's other files."""
    slides = get_scoring_plan().run.slides
    return [f"{SLIDES}/{slug}/{step}.json" for slug, request in slides.items() for step in request.steps]


def get_final_records(wildcards):
    slides = get_scoring_plan().run.slides
    return [f"{SLIDES}/{slug}/{request.steps[-1]}.json" for slug, request in slides.items() if request.steps]


# Training inputs


def get_trained_model_files(wildcards):
    with exit_on_input_error():
        if not training.models:
            raise InputError("Nothing to train on: give a recipe with --configfile, or set train.labels.")
    files = [training.get_model_directory(settings.train.name) / name for name in MODEL_FILENAMES]
    return [*files, context.get_manifest_path(f"model-{settings.train.name}")]


def get_training_input(name):
    return lambda wildcards: training.jobs[wildcards.key].inputs[name]


def get_model_input(name):
    return lambda wildcards: training.models[wildcards.name].inputs[name]


def get_shards(wildcards):
    indices = range(training.count_shards(wildcards.key))
    return [training.root / "embed" / wildcards.key / f"shard-{index:05}" for index in indices]


def get_image_tables(rule_name):
    return lambda wildcards: [RESULTS / "evaluation" / name / "images.parquet" for name in training.compared[rule_name]]


@cache
def get_validation():
    with exit_on_input_error():
        return training.make_validation_job()


# Resources


@cache
def get_large_slide_threads(step):
    return context.compute_thread_count(step, cores=None if IS_ON_CLUSTER else workflow.resource_settings.cores)


def get_slide_threads(step):
    def get_threads(wildcards):
        return 1 if get_scoring_plan().run.slides[wildcards.slug].is_small else get_large_slide_threads(step)

    return get_threads


def get_slide_memory(step):
    """On one machine, return the maximum as a constant, because each function slows the planning of a large cohort."""
    if IS_ON_CLUSTER:
        return lambda wildcards, threads, attempt: (1500 + 300 * threads) * 2 ** (attempt - 1)
    threads = get_large_slide_threads(step) if settings.slides else context.compute_thread_count(step, cores=None)
    return 1500 + 300 * threads


def scale_with_attempt(initial):
    """Return a resource that starts at `initial` and doubles with each retry on a cluster."""
    return (lambda wildcards, attempt: initial * 2 ** (attempt - 1)) if IS_ON_CLUSTER else initial
