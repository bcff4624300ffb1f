"""The plan: operators as data, their properties, and how they are compiled and shown."""
