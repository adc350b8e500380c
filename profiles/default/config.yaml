# Snakemake applies this to every run. One bad slide must not stop the rest, nor a killed job block the next run.
keep-going: true
rerun-incomplete: true
scheduler: greedy
# Snakemake weighs this many waiting jobs whenever one ends, and may start them all. Weighing every one would take
# time that grows with the square of the cohort.
scheduler-subsample: 4
# Each job stores a key of its params and its step's version, which `common.smk` compares. The params that Snakemake
# would compare include paths, and moving files, or editing a rule or the environment, must rerun nothing.
rerun-triggers: [mtime]
printshellcmds: true
