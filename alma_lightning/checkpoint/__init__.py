"""Reading and writing checkpoints, with one file for each old format."""
