"""Finds out which of a source's messages are done, so that they can be acknowledged.

Elements carry no tags. The stages between the source and the consumer count what they give, and
say what they hold. `links` turns that into positions, and `tracker` follows those up to the source.
A run that has no such source runs none of this.
"""
