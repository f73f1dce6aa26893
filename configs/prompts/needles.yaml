benchmark: needles
