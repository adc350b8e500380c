"""The scoring rules of earlier releases."""
