"""Reading and writing CSV. `parser.py` says how a file is read."""
