"""The race: each job for us, at our defaults, and for every peer that can do it, at its best."""
