"""Many fits: methods by training sizes by repeats, as in the paper; or one job on many splits."""
