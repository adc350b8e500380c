# For `--sdm conda`. The jobs import CountIHC itself from wherever the Snakefile found it.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - -r pins.txt
