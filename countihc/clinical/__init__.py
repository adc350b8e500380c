"""The guidelines' scores, and how far a model is validated for them."""
