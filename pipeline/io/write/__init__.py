"""From a graph or its columns back to a file."""
