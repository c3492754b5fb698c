"""Types, symbolic sizes and the values of shape tensors, derived from the inputs."""
