# The model from which all three bundled ones learn. Release 0.6.0 bundled it, as `nuclear`.
# snakemake --cores 2 train --configfile config/recipes/nuclear-base.yaml --config data=FOLDER
train:
  name: nuclear-base
  marker: ki67
  labels:
    - path: ki67-breast/labels.csv
      weight: 0.4
      credit: github.com/AdamDlubak/Ki67; who marked the cells is not stated
      terms: none stated
    - path: he-breast/labels.csv
      weight: 0.31
      marks: all
      he: true
      credit: BRCA-M2C (Abousamra et al. 2021)
      terms: BSD-3-Clause
    - path: ki67-glioma/labels.csv
      weight: 0.06
      credit: github.com/AntoineRouland/ki67
      terms: none stated
    - path: ki67-prostate/labels.csv
      weight: 0.05
      marks: all
      credit: TMARKER (Schüffler et al. 2013)
      terms: the repository is GPL-2.0
    - path: er-pr-endometrium/labels.csv
      weight: 0.07
      marks: detection  # Its stroma is dense and often brown, which would teach that brown is not tumour.
      credit: EndoNuke (Naumov et al. 2022)
      terms: CC BY 4.0
    - path: he-monuseg/labels.csv
      weight: 0.06
      he: true
      credit: MoNuSeg (Kumar et al. 2017, 2020)
      terms: non-commercial Creative Commons
    - path: he-tnbc/labels.csv
      weight: 0.03
      he: true
      own_cases: true  # Its t02 is not ki67-bcdata's.
      credit: TNBC (Naylor et al. 2019)
      terms: CC BY 4.0
    - path: simulated
      weight: 0.02
    - path: ki67-bcdata/labels.csv
      weight: 0
      credit: BCData (Huang et al. 2020)
      terms: non-commercial
    - path: ki67-other-lab/labels.csv
      weight: 0
      credit: DeepLIIF (Ghahremani et al. 2022), apparently cut from BCData (Huang et al. 2020)
      terms: non-commercial
  tumour_threshold: 0.55  # The best mean F1 over all the held-out sets, which is flat from 0.5 to 0.6.
  finetune:
    steps: 9000
    learning_rate: 0.004
    augment: {glass: 0}
  limits:
    - It cannot tell in-situ from invasive carcinoma, nor benign epithelium from tumour. Outline the tumour.
    - It calls some lymphocytes and stromal cells tumour, and leaves out some tumour, above all where its cells are small
      or scattered. Look at the report's crops. For lymphoma, score the population `all`.
    - Faint brown counts as positive, as in its breast labels. A lab that calls faint brown negative will find its scores
      high.
    - Its real Ki67 labels are 24 fields. Most of its positive nuclei were painted on in training.
    - It has never seen neuroendocrine tumours, lymphoma, melanin, cytology, frozen sections or a red chromogen, and no
      label has told it which ER or PR nuclei are positive.
    - The held-out images also served to choose its settings, so its results on them are optimistic. The glioma and
      prostate results are from one case and two fields.
