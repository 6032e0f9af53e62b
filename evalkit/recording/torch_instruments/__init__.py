"""Each file here is an instrument that starts once the program has imported torch."""
