"""From pixels to nuclei, with their stain and density maps."""
