usage:
  mandatory-flags:
    desc: Name the cohort and the results folder. With neither, a simulated demo cohort is scored.
    flags: "--config slides=cohort.csv results=out"
  software-stack-deployment:
    conda: true
    apptainer: false
    apptainer+conda: false
  report: true
