"""Integer arrays in, integer arrays out."""
