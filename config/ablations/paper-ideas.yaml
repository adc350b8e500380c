# Each idea of the paper in turn, with frozen open teachers, a frozen student and the paper's losses.
# snakemake --cores 2 compare --configfile config/ablations/paper-ideas.yaml --config data=FOLDER
train:
  marker: ki67
  labels: [ki67-breast/labels.csv, {path: ki67-other-lab/labels.csv, weight: 0}]
  teachers:
    clip-l:
      library: open_clip
      model: ViT-L-14-quickgelu
      pretrained: openai
      terms: MIT
    dinov2-b:
      model: vit_base_patch14_dinov2.lvd142m
      options: {img_size: 224}
      terms: Apache-2.0
    dinov2-s:
      model: vit_small_patch14_dinov2.lvd142m
      options: {img_size: 224}
      terms: Apache-2.0
  sample: {images: [unlabelled/images.csv], groups: 136, probe_groups: 80, val_groups: 40}
  agglomerate: {steps: 150}
  finetune:
    steps: 400
    batch: 8
    learning_rate: 0.003
    frozen: true
    losses: {bins: 0.1, count: 0.3, transport: 0.03, variation: 0.01, sinkhorn_steps: 15}
  int8: false
compare:
  variants:
    no-distillation: {agglomerate: {strategy: none}}
    clip-l-alone: {agglomerate: {only: clip-l}}
    dinov2-b-alone: {agglomerate: {only: dinov2-b}}
    dinov2-s-alone: {agglomerate: {only: dinov2-s}}
    equal: {agglomerate: {strategy: equal}}
    tdrop: {agglomerate: {strategy: tdrop}}
    rats: {}
    rats-rank-prompts: {anchors: {prompts: rank}}
    rats-learned-anchors: {student: {head: learned}}
    rats-regression: {student: {head: regression}}
    rats-no-exclusivity: {finetune: {losses: {exclusivity: 0}}}
    rats-unfrozen: {finetune: {frozen: false}}
    no-distillation-unfrozen: {agglomerate: {strategy: none}, finetune: {frozen: false}}
