"""Label files and public label sets."""
