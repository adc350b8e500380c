# The bundled model `nuclear`: `nuclear-base`, taught to give the same maps whether or not there is glass nearby.
# snakemake --cores 2 train --configfile config/recipes/nuclear.yaml --config data=FOLDER
train:
  name: nuclear
  marker: ki67
  start_from: results/models/nuclear-base  # Train it first. Its card supplies the limits, and the credit for these sets.
  imitate: results/models/nuclear-base
  labels:
    - {path: ki67-breast/labels.csv, weight: 0.4}
    - {path: he-breast/labels.csv, weight: 0.31, he: true, marks: all}
    - {path: ki67-glioma/labels.csv, weight: 0.06}
    - {path: ki67-prostate/labels.csv, weight: 0.05, marks: all}
    - {path: er-pr-endometrium/labels.csv, weight: 0.07, marks: detection}
    - {path: he-monuseg/labels.csv, weight: 0.06, he: true}
    - {path: he-tnbc/labels.csv, weight: 0.03, he: true, own_cases: true}
    - {path: simulated, weight: 0.02}
    - {path: ki67-bcdata/labels.csv, weight: 0}
    - {path: ki67-other-lab/labels.csv, weight: 0}
  finetune:
    steps: 1800
    learning_rate: 0.0015
    losses: {imitation: 16}
    augment: {glass: 0.5}
