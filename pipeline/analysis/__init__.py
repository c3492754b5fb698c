"""Types, symbolic sizes and constant evaluation."""
