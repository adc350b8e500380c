"""Metrics against point annotations, and agreement between readers."""
