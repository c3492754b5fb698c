"""Building a model from nothing."""
