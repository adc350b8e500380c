"""Opening the study of an earlier release."""
