"""Stage 1: teachers, their cache, and rank-aware teacher selection."""
