rule simulate:
    """Simulate a small label set."""
    output:
        labels=directory(training.simulations / "{name}"),
    log:
        LOGS / "simulate/{name}.log",
    localrule: True
    conda:
        ENV
    params:
        run_step=get_step_command,
        pattern=lambda wildcards: SIMULATED_LABEL_SETS[wildcards.name],
    shell:
        "{params.run_step} simulate --pattern {params.pattern} --output {output.labels:q} 2>&1 | tee {log:q}"


# Each stage's checkpoint is beside its output and undeclared, so that Snakemake leaves it when a job fails.
rule agglomerate:
    """Stage 1: distil the teachers into the student."""
    input:
        crops=get_training_input("crops"),
        statistics=get_training_input("statistics"),
        ranks=get_training_input("ranks"),
    output:
        student=training.root / "agglomerate/{key}/student.safetensors",
        curve=training.root / "agglomerate/{key}/curve.csv",
    log:
        LOGS / "agglomerate/{key}.log",
    conda:
        ENV
    threads: 16
    resources:
        mem_mb=scale_with_attempt(16000),
        runtime=scale_with_attempt(720),
        gpu=settings.gpus,
    params:
        run_step=get_step_command,
        student=get_training_option("student"),
        stage=get_training_option("stage"),
        per=get_training_option("per"),
        seed=get_training_option("seed"),
    shell:
        "{params.run_step} agglomerate --student {params.student} --stage {params.stage} --per {params.per}"
        " --seed {params.seed} --gpus {resources.gpu} --crops {input.crops:q} --statistics {input.statistics:q}"
        " --ranks {input.ranks:q} --curve {output.curve:q} --output {output.student:q} 2>&1 | tee {log:q}"


rule finetune:
    """Stage 2: train the counting network against its anchors."""
    input:
        anchors=get_training_input("anchors"),
        start=get_training_input("start"),
        simulated=get_training_input("simulated"),
    output:
        counter=training.root / "finetune/{key}/counter.safetensors",
        curve=training.root / "finetune/{key}/curve.csv",
    log:
        LOGS / "finetune/{key}.log",
    conda:
        ENV
    threads: 16
    resources:
        mem_mb=scale_with_attempt(16000),
        runtime=scale_with_attempt(720),
        gpu=settings.gpus,
    params:
        run_step=get_step_command,
        recipe=get_training_option("recipe"),
        parent=get_training_option("parent"),
        imitated=get_training_option("imitated"),
    shell:
        "{params.run_step} finetune --recipe {params.recipe} --parent {params.parent} --imitated {params.imitated}"
        " --gpus {resources.gpu} --anchors {input.anchors:q} --start {input.start:q} --curve {output.curve:q}"
        " --output {output.counter:q} 2>&1 | tee {log:q}"


rule export:
    """Write the model's ONNX graph and its card."""
    input:
        counter=get_training_input("counter"),
        anchors=get_training_input("anchors"),
        simulated=get_training_input("simulated"),
    output:
        model=directory(training.root / "export/{key}/model"),
    log:
        LOGS / "export/{key}.log",
    conda:
        ENV
    resources:
        mem_mb=scale_with_attempt(8000),
        runtime=scale_with_attempt(30),
    params:
        run_step=get_step_command,
        recipe=get_training_option("recipe"),
        parent=get_training_option("parent"),
        imitated=get_training_option("imitated"),
    shell:
        "{params.run_step} export --recipe {params.recipe} --parent {params.parent} --imitated {params.imitated}"
        " --counter {input.counter:q} --anchors {input.anchors:q} --output {output.model:q} 2>&1 | tee {log:q}"


rule evaluate:
    """Evaluate a new model on the `val` rows, and add the results to its card."""
    input:
        check_manifest("model-{name}", get_evaluation_job, "evaluation/{name}/images.parquet"),
        model=get_model_input("model"),
        curves=get_model_input("curves"),
        crops=get_model_input("crops"),
        statistics=get_model_input("statistics"),
        ranks=get_model_input("ranks"),
    output:
        model=[RESULTS / "models/{name}" / file for file in MODEL_FILENAMES],
        page=RESULTS / "evaluation/{name}/evaluation.html",
        figures=[RESULTS / "evaluation/{name}" / file for file in (*EVALUATION_FILES, "diagnostics.json")],
        manifest=context.get_manifest_path("model-{name}"),
    log:
        LOGS / "evaluate/{name}.log",
    conda:
        ENV
    threads: 4
    resources:
        mem_mb=scale_with_attempt(6000),
        runtime=scale_with_attempt(60),
    params:
        run_step=get_step_command,
        labels=get_model_option("labels"),
        split=get_model_option("split"),
        fold=get_model_option("fold"),
        marker=get_model_option("marker"),
        parent=get_model_option("parent"),
        model_directory=lambda wildcards: format_option(training.get_model_directory(wildcards.name)),
        job=get_job_option(get_evaluation_job),
    shell:
        "{params.run_step} evaluate --model {input.model:q} --curves {input.curves:q} --crops {input.crops:q}"
        " --statistics {input.statistics:q} --ranks {input.ranks:q} --labels {params.labels}"
        " --split {params.split} --fold {params.fold} --marker {params.marker} --parent {params.parent}"
        " --model-directory {params.model_directory} --page {output.page:q} --threads {threads} --job {params.job}"
        " --manifest {output.manifest:q} --outputs {output:q} 2>&1 | tee {log:q}"


rule validate:
    """Evaluate a finished model on the labels that the `evaluate` settings name."""
    input:
        check_manifest("validate", get_validation_job, "evaluation.html"),
        simulated=lambda wildcards: get_validation().inputs["simulated"],
    output:
        page=update(RESULTS / "evaluation.html"),
        figures=[update(RESULTS / file) for file in EVALUATION_FILES],
        manifest=update(context.get_manifest_path("validate")),
    log:
        LOGS / "validate.log",
    conda:
        ENV
    threads: 8
    resources:
        mem_mb=scale_with_attempt(6000),
        runtime=scale_with_attempt(240),
    params:
        run_step=get_step_command,
        model=get_validation_option("model"),
        labels=get_validation_option("labels"),
        split=get_validation_option("split"),
        by=get_validation_option("by"),
        marker=get_validation_option("marker"),
        job=get_job_option(get_validation_job),
    shell:
        "{params.run_step} validate --model {params.model} --labels {params.labels} --split {params.split}"
        " --by {params.by} --marker {params.marker} --page {output.page:q} --threads {threads} --job {params.job}"
        " --manifest {output.manifest:q} --outputs {output:q} 2>&1 | tee {log:q}"


rule compare:
    """Train each variant with each seed, and tabulate their results."""
    input:
        check_manifest("compare", partial(get_comparison_job, "compare"), "compare.md"),
        images=get_image_tables("compare"),
    output:
        table=RESULTS / "compare.md",
        scores=RESULTS / "compare.csv",
        manifest=context.get_manifest_path("compare"),
    log:
        LOGS / "compare.log",
    localrule: True
    conda:
        ENV
    params:
        run_step=get_step_command,
        sets=get_compared_sets,
        job=get_job_option(partial(get_comparison_job, "compare")),
    shell:
        "{params.run_step} compare --images {input.images:q} --sets {params.sets} --scores {output.scores:q}"
        " --table {output.table:q} --job {params.job} --manifest {output.manifest:q} 2>&1 | tee {log:q}"


rule crossvalidate:
    """Hold out each fold of the cases in turn, and pool the results."""
    input:
        check_manifest("crossvalidate", partial(get_comparison_job, "crossvalidate"), "crossvalidate.md"),
        images=get_image_tables("crossvalidate"),
    output:
        table=RESULTS / "crossvalidate.md",
        scores=RESULTS / "crossvalidate.csv",
        manifest=context.get_manifest_path("crossvalidate"),
    log:
        LOGS / "crossvalidate.log",
    localrule: True
    conda:
        ENV
    params:
        run_step=get_step_command,
        sets=get_compared_sets,
        job=get_job_option(partial(get_comparison_job, "crossvalidate")),
    shell:
        "{params.run_step} crossvalidate --images {input.images:q} --sets {params.sets} --scores {output.scores:q}"
        " --table {output.table:q} --job {params.job} --manifest {output.manifest:q} 2>&1 | tee {log:q}"
