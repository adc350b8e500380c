# Add your site's account and partitions in a second profile: see docs/cluster.md.
executor: slurm
jobs: 200
retries: 2
latency-wait: 60
# A slide's four steps are one Slurm job, which no other slide shares.
groups:
  - tile=slide
  - infer=slide
  - score=slide
  - fields=slide
