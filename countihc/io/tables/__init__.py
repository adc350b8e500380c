"""Reading of user-supplied tables, and writing of result tables."""
