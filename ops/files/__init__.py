"""Reading and writing files: the formats, indexes and stores."""
