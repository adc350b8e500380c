# Does RATS help, given teachers that were first fine-tuned to count on every label set?
# snakemake --cores 2 compare --configfile config/recipes/nuclear-base.yaml config/ablations/teachers.yaml --config data=FOLDER
train:
  teachers:
    convnext-t:
      model: convnext_tiny.in12k_ft_in1k
      input_px: 128
      terms: Apache-2.0
      finetune: {steps: 900, batch: 8, learning_rate: 0.0006}
    resnet34:
      model: resnet34.a1_in1k
      input_px: 128
      terms: Apache-2.0
      finetune: {steps: 1100, batch: 8, learning_rate: 0.003}
  sample:
    images: [unlabelled/images.csv]
    labels: [ki67-breast/labels.csv, ki67-glioma/labels.csv]
    groups: 192
    probe_groups: 96
    val_groups: 48
  agglomerate: {steps: 500}
  finetune: {steps: 1100, batch: 8}
  int8: false
compare:
  sets: [ki67-breast, ki67-glioma, ki67-bcdata, he-breast]
  seeds: [0]
  variants:
    no-distillation: {agglomerate: {strategy: none}}
    rats: {}
