"""The quality checks, and the reasons for each status.

A check's module holds its limits, its `check_*` function, its finding and that finding's message. `checks` runs them,
and `findings` gathers the classes.
"""
