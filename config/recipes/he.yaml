# The bundled model `he`: `nuclear-base` at a finer scale, which parts the crowded nuclei of H&E better.
# snakemake --cores 2 train --configfile config/recipes/he.yaml --config data=FOLDER
train:
  name: he
  marker: he
  start_from: results/models/nuclear-base  # Train it first. Its card supplies the credit for these sets.
  labels:
    - {path: he-monuseg/labels.csv, weight: 0.42, he: true}
    - {path: he-breast/labels.csv, weight: 0.4, he: true, marks: all}
    - {path: he-tnbc/labels.csv, weight: 0.18, he: true}
  student: {mpp: 0.7}
  finetune:
    steps: 1600
    learning_rate: 0.0015
    losses: {blur_um: 1.6, consistency: 0}
    augment: {scale: 1.2, overstain: 0, glass: 0, restain: 0.7, regrade: 0.3}
  limits:
    - It counts every nucleus, of tumour or not, and gives no percentage.
    - It has seen only small fields from three public sets. Its tumour call has learned only from breast tissue.
