"""Cohort tables, the HTML report, and exports to QuPath."""
