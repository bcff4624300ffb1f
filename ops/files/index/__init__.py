"""Reading files at any position: `index=`, and the tables of `from_arrow`."""
