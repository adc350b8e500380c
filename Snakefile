# CountIHC: Ki67 and PD-L1 scores for cohorts of whole-slide images.

from snakemake.utils import min_version

min_version("9.27")


configfile: f"{workflow.basedir}/config/config.yaml"


report: "workflow/report.rst"


include: "workflow/rules/common.smk"
include: "workflow/rules/scoring.smk"
include: "workflow/rules/teachers.smk"
include: "workflow/rules/training.smk"


rule all:
    """Score the cohort. Each slide's records are targets too, so that the next run retries the slides that failed."""
    default_target: True
    input:
        get_slide_records,
        rules.report.output,


rule train:
    """Train and evaluate the model that the `train` settings describe."""
    input:
        get_trained_model_files,


onstart:
    start_run()


onsuccess:
    finish_run()


onerror:
    write_partial_report()
