"""Where metrics run. Each `Strategy` with a name in this folder can be chosen by that name."""
