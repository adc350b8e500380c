"""The typed and validated schema of the settings."""
