# A short run of a ViT student on the open teachers, frozen in stage 2 as in the paper.
# snakemake --cores 2 train --configfile config/ablations/{paper-ideas,vit}.yaml --config data=FOLDER
train:
  name: vit
  student:
    backbone: vit_small_patch14_dinov2.lvd142m
    options: {img_size: 224}
    window_px: 224
    mpp: 0.5
    block_px: 8
    width: 96
  agglomerate: {steps: 50, batch: 4, learning_rate: 0.00005, input_px: 224}
  finetune: {steps: 200, batch: 4, learning_rate: 0.003, frozen: true}
