"""One file for each kind of modality. The file's name is the kind, and the file defines one Encoder."""
