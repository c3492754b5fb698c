"""Making and reading the inputs on which a model is run."""
