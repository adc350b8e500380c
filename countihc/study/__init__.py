"""A results directory as a study: its persistent state, and how a run's slides match the stored ones."""
