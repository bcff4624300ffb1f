"""File formats, one a file, over one block reader."""
