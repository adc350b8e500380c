"""The model directory, its card, and the runtimes that execute it."""
