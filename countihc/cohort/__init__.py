"""The sample sheet, and its reference scores."""
