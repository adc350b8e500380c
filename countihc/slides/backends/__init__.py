"""One backend for each family of slide formats."""
