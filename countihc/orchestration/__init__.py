"""Planning a run's jobs, and running Snakemake."""
