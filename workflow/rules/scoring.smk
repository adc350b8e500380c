checkpoint demo:
    """Simulate a small cohort with known counts."""
    input:
        check_manifest("demo", get_demo_job, "simulated-cohort"),
    output:
        cohort=directory(RESULTS / "simulated-cohort"),
        manifest=context.get_manifest_path("demo"),
    log:
        LOGS / "demo.log",
    localrule: True
    conda:
        ENV
    params:
        run_step=get_step_command,
        job=get_job_option(get_demo_job),
    shell:
        "{params.run_step} demo --output {output.cohort:q} --job {params.job} --manifest {output.manifest:q}"
        " 2> {log:q}"


# A slide and its model are params, not inputs: their hashes in the job's key decide a rerun, not their paths or times.
# A step's record is its last output, so that Snakemake touches it after the files that it lists.
rule tile:
    """Detect a slide's tissue, and plan the tiles that cover it."""
    input:
        check_slide_record("tile"),
        model=get_pending_model_files,
    output:
        tiles=SLIDE / "tiles.parquet",
        mask=SLIDE / "tissue.png",
        overview=SLIDE / "overview.jpg",
        record=SLIDE / "tile.json",
    log:
        LOGS / "tile/{slug}.log",
    conda:
        ENV
    threads: get_slide_threads("tile")
    resources:
        mem_mb=get_slide_memory("tile"),
        runtime=scale_with_attempt(10),
    params:
        run_step=get_step_command,
        slide=get_slide_option("tile", "slide"),
        fingerprint=get_slide_option("tile", "fingerprint"),
        content_hash=get_slide_option("tile", "content_hash"),
        mpp=get_slide_option("tile", "mpp"),
        mpp_from_sheet=get_slide_option("tile", "mpp_from_sheet"),
        model=get_slide_option("tile", "model"),
        model_error=get_slide_option("tile", "model_error"),
        pattern=get_slide_option("tile", "pattern"),
        tile_px=get_slide_option("tile", "tile_px"),
        directory=get_slide_option("tile", "directory"),
        job=get_slide_option("tile", "job"),
    shell:
        "{params.run_step} tile --slide {params.slide} --fingerprint {params.fingerprint}"
        " --content-hash {params.content_hash} --mpp {params.mpp} --mpp-from-sheet {params.mpp_from_sheet}"
        " --model {params.model} --model-error {params.model_error} --pattern {params.pattern}"
        " --tile-px {params.tile_px} --directory {params.directory} --threads {threads} --job {params.job}"
        " 2> {log:q}"


rule infer:
    """Predict a slide's density maps, and detect its nuclei in them."""
    input:
        check_slide_record("infer"),
        tile=get_step_outputs("tile"),
    output:
        detections=SLIDE / "detections.parquet",
        mask=SLIDE / "focused.png",
        record=SLIDE / "infer.json",
    log:
        LOGS / "infer/{slug}.log",
    priority: 1
    conda:
        ENV
    threads: get_slide_threads("infer")
    resources:
        mem_mb=get_slide_memory("infer"),
        runtime=scale_with_attempt(20),
        gpu=int(settings.inference.device == "cuda"),
    params:
        run_step=get_step_command,
        slide=get_slide_option("infer", "slide"),
        content_hash=get_slide_option("infer", "content_hash"),
        mpp=get_slide_option("infer", "mpp"),
        model=get_slide_option("infer", "model"),
        pattern=get_slide_option("infer", "pattern"),
        device=get_slide_option("infer", "device"),
        directory=get_slide_option("infer", "directory"),
        job=get_slide_option("infer", "job"),
    shell:
        "{params.run_step} infer --slide {params.slide} --content-hash {params.content_hash} --mpp {params.mpp}"
        " --model {params.model} --pattern {params.pattern} --device {params.device}"
        " --directory {params.directory} --threads {threads} --job {params.job} 2> {log:q}"


rule score:
    """Count a slide's cells, by region and in its hotspot, and write their density maps."""
    input:
        check_slide_record("score"),
        infer=get_step_outputs("infer"),
    output:
        nuclei=SLIDE / "nuclei.parquet",
        cells=SLIDE / "cells.parquet",
        density=directory(SLIDE / "density"),
        record=SLIDE / "score.json",
    log:
        LOGS / "score/{slug}.log",
    priority: 2
    conda:
        ENV
    threads: get_slide_threads("score")
    resources:
        mem_mb=get_slide_memory("score"),
        runtime=scale_with_attempt(5),
    params:
        run_step=get_step_command,
        regions=get_slide_option("score", "regions"),
        core_map=get_slide_option("score", "core_map"),
        copies=get_slide_option("score", "copies"),
        hashes=get_slide_option("score", "hashes"),
        corrections=get_slide_option("score", "corrections"),
        method=get_slide_option("score", "method"),
        directory=get_slide_option("score", "directory"),
        job=get_slide_option("score", "job"),
    shell:
        "{params.run_step} score --regions {params.regions} --core-map {params.core_map} --copies {params.copies}"
        " --hashes {params.hashes} --corrections {params.corrections} --method {params.method}"
        " --directory {params.directory} --threads {threads} --job {params.job} 2> {log:q}"


# The QuPath file is not a declared output, because users edit it and Snakemake would delete it.
rule fields:
    """Crop the fields that the report shows, and export to QuPath."""
    input:
        check_slide_record("fields"),
        score=get_step_outputs("score"),
        overview=get_step_outputs("tile", "overview.jpg"),
        mask=get_step_outputs("infer", "focused.png"),
    output:
        preview=SLIDE / "preview.js",
        record=SLIDE / "fields.json",
    log:
        LOGS / "fields/{slug}.log",
    priority: 3
    conda:
        ENV
    threads: get_slide_threads("fields")
    resources:
        mem_mb=get_slide_memory("fields"),
        runtime=scale_with_attempt(5),
    params:
        run_step=get_step_command,
        slide=get_slide_option("fields", "slide"),
        content_hash=get_slide_option("fields", "content_hash"),
        mpp=get_slide_option("fields", "mpp"),
        origin=get_slide_option("fields", "origin"),
        qupath_cells=get_slide_option("fields", "qupath_cells"),
        export_name=get_slide_option("fields", "export_name"),
        directory=get_slide_option("fields", "directory"),
        job=get_slide_option("fields", "job"),
    shell:
        "{params.run_step} fields --slide {params.slide} --content-hash {params.content_hash} --mpp {params.mpp}"
        " --origin {params.origin} --qupath-cells {params.qupath_cells} --export-name {params.export_name}"
        " --directory {params.directory} --threads {threads} --job {params.job} 2> {log:q}"


rule report:
    """Write the cohort's tables and page. Those of the last run remain until the new ones are complete."""
    input:
        check_manifest("report", get_report_job, "report.html"),
        records=get_final_records,
    output:
        page=report(update(RESULTS / "report.html"), category="Cohort"),
        csv=[report(update(RESULTS / f"{name}.csv"), category="Cohort") for name in COHORT_TABLES],
        parquet=[update(RESULTS / f"{name}.parquet") for name in COHORT_TABLES],
        manifest=update(context.get_manifest_path("report")),
    log:
        LOGS / "report.log",
    localrule: True
    conda:
        ENV
    params:
        run_step=get_step_command,
        results=subpath(output.page, parent=True),
        run_key=get_run_key,
        job=get_job_option(get_report_job),
    shell:
        "{params.run_step} report --results {params.results:q} --run-key {params.run_key} --job {params.job}"
        " 2>&1 | tee {log:q}"


rule calibrate:
    """Fit each marker's threshold to the cohort's references."""
    input:
        check_manifest("calibrate", get_calibration_job, "calibration.html"),
        records=get_slide_records,
        tables=rules.report.output,
    output:
        settings=update(RESULTS / "settings.yaml"),
        figures=[update(RESULTS / f"calibration.{suffix}") for suffix in ("html", "txt", "csv", "parquet")],
        manifest=update(context.get_manifest_path("calibrate")),
    log:
        LOGS / "calibrate.log",
    localrule: True
    conda:
        ENV
    params:
        run_step=get_step_command,
        results=subpath(output.settings, parent=True),
        run_key=get_run_key,
        job=get_job_option(get_calibration_job),
    shell:
        "{params.run_step} calibrate --results {params.results:q} --run-key {params.run_key} --job {params.job}"
        " --manifest {output.manifest:q} --outputs {output:q} 2>&1 | tee {log:q}"
