"""Computing what a node yields from constant inputs."""
