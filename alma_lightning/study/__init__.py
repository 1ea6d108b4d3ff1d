"""Methods by training sizes by repeats, as in the paper."""
