"""Slide discovery, fingerprinting and reading."""
