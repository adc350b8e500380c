# The whole training graph on simulated data, with small untrained teachers and no download. It shows that the graph
# runs, and nothing about accuracy.
# snakemake --cores 2 train --configfile config/recipes/tiny.yaml
train:
  name: tiny
  marker: ki67
  labels: [simulated]
  student: {pretrained: false, logit_scale: 50, tumour_width: 16}
  anchors: {encoder: ViT-S-32-alt, pretrained: null}
  teachers:
    clip:
      library: open_clip
      model: ViT-S-32-alt
      pretrained: false
    tuned:
      model: resnet10t
      pretrained: false
      input_px: 96
      finetune: {steps: 10, batch: 2, crop_px: 64}
  sample: {groups: 4, probe_groups: 8, val_groups: 4, field_um: 96, shard_groups: 16}
  probe: {steps: 30, batch: 4}
  agglomerate: {steps: 10, batch: 4, input_px: 96}
  finetune:
    steps: 120
    batch: 4
    crop_px: 96
    learning_rate: 0.004
    losses: {bins: 0.1, count: 0.1, transport: 0.003, sinkhorn_steps: 15}
    augment: {restain: 0, paint: 0, overstain: 0, destain: 0, cytoplasm: 0, dirt: 0}
