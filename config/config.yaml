# Every scoring setting, with its default. Change them in a file of your own, given with --configfile, or with
# --config KEY=VALUE. A misspelt key is an error. README.md, beside this file, has the training settings.

results: results

## A slide sheet, a folder or files; one or a list. With none, the study's own, or else the simulated demo cohort.
# slides: []

## The results folder remembers its slides, settings and models: see docs/study.md.
# recount: false  # Replace the results of an earlier release or bundled model.
# reset: false  # Forget the remembered settings.
# only: false  # Drop the slides that `slides` does not list.

## For slides whose row in the sheet gives none. A marker is never assumed. `mpp` is for files that state no pixel size.
# marker: null
# model: null
# mpp: null
# threshold: null  # The least DAB of a positive cell, in optical density. By default the model decides.
# intensity_bounds: null  # The least DAB of weak, moderate and strong cells. By default [0.2, 0.4, 0.6].
# population: null  # The nuclei that are scored: tumour or all. By default tumour, and for H&E all.

## Your own markers, and changes to the built-in ones: see docs/reference.md.
# markers: {}

## In qupath.geojson, cells are `points` in a few objects, or `detections` that each have their measurements.
# qupath_cells: points

# inference:
#   tile_px: 1536  # The side of the blocks that the network takes, in the model's pixels; a multiple of 64.
#   device: auto  # cpu, cuda, or auto for a GPU where there is one. Under Slurm, only cuda asks for a GPU.
#   # torch-cpu runs a GPU's code on the CPU, slowly and in full precision.

# regions:
#   origin: bounds  # Where GeoJSON coordinates start. Use canvas for slides that QuPath opened with --no-crop.
#   tumour: [Tumor, Tumour]  # Classes that are scored, besides outlines with no class.
#   exclude: [Necrosis]  # Classes that are left out, besides those that end in *, such as Ignore*.
#   control: [Control]  # Classes that are scored apart from the case.

# scoring:
#   tumour_threshold: null  # The least tumour probability of a counted nucleus. By default, the model's.
#   min_cells: 100  # With fewer there is no score.
#   hotspot_cells: 500
#   hotspot_mm2: null  # If given, the hotspot is a circle of this area that holds at least min_cells.
#   max_lost_fraction: 0.3  # A slide that loses more of its tissue to artefacts needs review.
