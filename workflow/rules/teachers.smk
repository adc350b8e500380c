rule anchors:
    """Encode the count prompts with CLIP's text encoder."""
    output:
        anchors=training.root / "anchors/{key}/anchors.safetensors",
    log:
        LOGS / "anchors/{key}.log",
    conda:
        ENV
    resources:
        mem_mb=scale_with_attempt(6000),
        runtime=scale_with_attempt(20),
    params:
        run_step=get_step_command,
        pattern=get_training_option("pattern"),
        settings=get_training_option("settings"),
    shell:
        "{params.run_step} anchors --pattern {params.pattern} --settings {params.settings}"
        " --output {output.anchors:q} 2>&1 | tee {log:q}"


rule admit:
    """Check that a teacher's cache fits on the disk, before it is written."""
    output:
        size_estimate=training.root / "embed/{key}/size.json",
    log:
        LOGS / "admit/{key}.log",
    priority: 10
    localrule: True
    conda:
        ENV
    params:
        run_step=get_step_command,
        teacher=get_training_option("teacher"),
        network=get_training_option("network"),
        crop_count=lambda wildcards: training.count_crops(wildcards.key),
    shell:
        "{params.run_step} admit --teacher {params.teacher} --network {params.network}"
        " --crop-count {params.crop_count} --output {output.size_estimate:q} 2>&1 | tee {log:q}"


rule sample:
    """Sample nested crop groups from the tissue."""
    input:
        simulated=get_training_input("simulated"),
    output:
        crops=directory(training.root / "sample/{key}/crops"),
    log:
        LOGS / "sample/{key}.log",
    conda:
        ENV
    resources:
        mem_mb=scale_with_attempt(6000),
        runtime=scale_with_attempt(120),
    params:
        run_step=get_step_command,
        images=get_training_option("images"),
        labels=get_training_option("labels"),
        held_out_labels=get_training_option("judged_on"),
        class_count=get_training_option("classes"),
        sampling=get_training_option("sampling"),
    shell:
        "{params.run_step} sample --images {params.images} --labels {params.labels}"
        " --held-out-labels {params.held_out_labels} --class-count {params.class_count}"
        " --sampling {params.sampling} --output {output.crops:q} 2>&1 | tee {log:q}"


rule embed:
    """Cache one shard of one teacher's tokens."""
    input:
        crops=get_training_input("crops"),
        counter=get_training_input("counter"),
        size_estimate=ancient(rules.admit.output.size_estimate),
    output:
        tokens=directory(training.root / "embed/{key}/shard-{shard}"),
    log:
        LOGS / "embed/{key}-{shard}.log",
    conda:
        ENV
    threads: 8
    resources:
        mem_mb=scale_with_attempt(12000),
        runtime=scale_with_attempt(60),
        gpu=min(1, settings.gpus),
    params:
        run_step=get_step_command,
        teacher=get_training_option("teacher"),
        network=get_training_option("network"),
        sampling=get_training_option("sampling"),
    shell:
        "{params.run_step} embed --teacher {params.teacher} --network {params.network}"
        " --sampling {params.sampling} --shard {wildcards.shard} --crops {input.crops:q}"
        " --counter {input.counter:q} --output {output.tokens:q} 2>&1 | tee {log:q}"


rule statistics:
    """Reduce a teacher's cache to each channel's mean and standard deviation."""
    input:
        crops=get_training_input("crops"),
        shards=get_shards,
    output:
        statistics=training.root / "embed/{key}" / OUTPUT_NAMES["embed"],
    log:
        LOGS / "statistics/{key}.log",
    conda:
        ENV
    resources:
        mem_mb=scale_with_attempt(6000),
        runtime=scale_with_attempt(60),
    params:
        run_step=get_step_command,
    shell:
        "{params.run_step} statistics --crops {input.crops:q} --output {output.statistics:q} 2>&1 | tee {log:q}"


rule probe:
    """Fit a counting head to a frozen teacher, and count the crops with it."""
    input:
        crops=get_training_input("crops"),
        statistics=get_training_input("statistics"),
        anchors=get_training_input("anchors"),
    output:
        counts=training.root / "probe/{key}/counts.parquet",
        curve=training.root / "probe/{key}/curve.csv",
    log:
        LOGS / "probe/{key}.log",
    conda:
        ENV
    threads: 4
    resources:
        mem_mb=scale_with_attempt(4000),
        runtime=scale_with_attempt(60),
    params:
        run_step=get_step_command,
        schedule=get_training_option("schedule"),
    shell:
        "{params.run_step} probe --schedule {params.schedule} --crops {input.crops:q}"
        " --statistics {input.statistics:q} --anchors {input.anchors:q} --curve {output.curve:q}"
        " --output {output.counts:q} 2>&1 | tee {log:q}"


rule count:
    """Count the crops with a fine-tuned teacher."""
    input:
        crops=get_training_input("crops"),
        counter=get_training_input("counter"),
    output:
        counts=training.root / "count/{key}/counts.parquet",
    log:
        LOGS / "count/{key}.log",
    conda:
        ENV
    threads: 8
    resources:
        mem_mb=scale_with_attempt(8000),
        runtime=scale_with_attempt(60),
        gpu=min(1, settings.gpus),
    params:
        run_step=get_step_command,
        network=get_training_option("network"),
        input_px=get_training_option("input_px"),
        sampling=get_training_option("sampling"),
    shell:
        "{params.run_step} count --network {params.network} --input-px {params.input_px}"
        " --sampling {params.sampling} --crops {input.crops:q} --counter {input.counter:q}"
        " --output {output.counts:q} 2>&1 | tee {log:q}"


rule rank:
    """Choose each group's teacher by its ranking loss."""
    input:
        counts=get_training_input("counts"),
    output:
        ranks=training.root / "rank/{key}/ranks.parquet",
    log:
        LOGS / "rank/{key}.log",
    conda:
        ENV
    resources:
        mem_mb=scale_with_attempt(2000),
        runtime=scale_with_attempt(10),
    params:
        run_step=get_step_command,
        teachers=get_training_option("teachers"),
        margin=get_training_option("margin"),
    shell:
        "{params.run_step} rank --teachers {params.teachers} --margin {params.margin} --counts {input.counts:q}"
        " --output {output.ranks:q} 2>&1 | tee {log:q}"
