"""Tissue masks, white balance, tiling and stain metrics."""
