"""Regions of interest, their classes, and a reader for each format."""
