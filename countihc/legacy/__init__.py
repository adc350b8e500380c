"""Converting what earlier releases stored. `study.legacy` and `scoring.legacy` build on later stages."""
