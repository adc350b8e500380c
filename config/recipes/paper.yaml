# The paper's teachers into ViT-B/14, for a GPU node. The two pathology teachers are gated, and this preset has never
# been run with their weights: see docs/training.md. Name your own slides and labels below.
# snakemake --cores 8 train --configfile config/recipes/paper.yaml --config data=FOLDER gpus=1
train:
  name: paper
  marker: ki67
  labels: [ki67-breast/labels.csv]
  student:
    backbone: vit_base_patch14_dinov2.lvd142m
    options: {img_size: 224}
    window_px: 224
    mpp: 0.5
    block_px: 8
    width: 768
  teachers:
    virchow2:
      model: hf-hub:paige-ai/Virchow2
      options: {mlp_layer: SwiGLUPacked, act_layer: SiLU}
      mean: [0.485, 0.456, 0.406]
      std: [0.229, 0.224, 0.225]
      terms: CC BY-NC-ND 4.0, which counts a student as a derivative
    h-optimus-1:
      model: hf-hub:bioptimus/H-optimus-1
      options: {init_values: 1.0e-5, dynamic_img_size: false}
      mean: [0.707223, 0.578729, 0.703617]
      std: [0.211883, 0.230117, 0.177517]
      terms: CC BY-NC-ND 4.0, which counts a student as a derivative
    clip-l:
      library: open_clip
      model: ViT-L-14-quickgelu
      pretrained: openai
      terms: MIT
  sample:
    images: [unlabelled/images.csv]
    field_um: 140  # The four crops then reach the teachers at 0.39 to 0.63 µm per pixel.
    groups: 8192
    probe_groups: 1024
    val_groups: 256
    shard_groups: 256
  probe: {steps: 3000, batch: 32}
  agglomerate: {steps: 20000, batch: 64, learning_rate: 1.0e-4, input_px: 224}
  finetune:
    steps: 20000
    batch: 32
    learning_rate: 3.0e-4
    frozen: true
    losses: {bins: 1, count: 1, transport: 0.1, variation: 0.01, exclusivity: 1, poisson: 0}
