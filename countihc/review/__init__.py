"""Reviewers' edits, their event log, and decisions."""
