"""`burnish run`: a whole fleet on one machine, for the length of one batch."""
