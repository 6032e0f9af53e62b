"""Views of a `Record`. Each is a pure function of it, and none needs torch."""
