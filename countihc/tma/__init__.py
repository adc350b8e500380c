"""Tissue microarrays: core maps, core detection, and the assignment of cores to map positions."""
