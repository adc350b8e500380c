"""Export of trained weights to a model directory."""
