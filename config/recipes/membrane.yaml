# The bundled model `membrane`: `nuclear-base`, taught on real tissue with membrane DAB painted on.
# snakemake --cores 2 train --configfile config/recipes/membrane.yaml --config data=FOLDER
train:
  name: membrane
  marker: pdl1
  start_from: results/models/nuclear-base  # Train it first. Its card supplies the credit for these sets.
  labels:
    - {path: ki67-breast/labels.csv, weight: 0.33}
    - {path: he-breast/labels.csv, weight: 0.3, he: true, marks: all}
    - {path: ki67-prostate/labels.csv, weight: 0.07, marks: all}
    - {path: he-monuseg/labels.csv, weight: 0.05, he: true}
    - {path: simulated-membrane, weight: 0.25}  # Which has the most negative cells among positive ones.
  finetune:
    steps: 1600
    learning_rate: 0.002
    augment: {membrane: true, keep_he: 0, overstain: 0}
  limits:
    - It has never learned from a real membrane stain, of PD-L1, HER2 or any other marker. Check its scores against your
      pathologists' with `countihc calibrate`.
    - Its stained immune cells and cytoplasm were painted on. Real macrophages may be counted as positive tumour cells.
    - Everything that limits the tumour call of `nuclear` limits it too.
