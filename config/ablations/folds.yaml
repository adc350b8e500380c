# A short cross-validation by case over all the breast fields.
# snakemake --cores 2 crossvalidate --configfile config/ablations/folds.yaml --config data=FOLDER
train:
  marker: ki67
  labels: [ki67-breast/labels.csv]
  finetune: {steps: 1500, learning_rate: 0.005}
compare:
  folds: 3
