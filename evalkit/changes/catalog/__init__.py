"""One file for each `Change`. `Settings`, `tune` and the contract test find them here."""
