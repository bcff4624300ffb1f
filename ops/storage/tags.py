"""The bytes that say what follows in a record. They are on disk, so none may ever change."""

NONE, FALSE, TRUE = b"N01"
INT, FLOAT, STR, BYTES, BYTEARRAY = b"ifsby"
LIST, TUPLE, SET, FROZENSET, DICT = b"ltezd"
ARRAY, NUMPY_SCALAR, COMPOSITE, EXCEPTION, PICKLE = b"ancxp"

# How a block of up to BLOCK_ITEMS items of a container is packed.
MIXED, INTS, FLOATS, STRS, BYTE_STRINGS = b"*IFSB"

# Version 2 only. NUMBERED goes before a value or a block that a later REFERENCE can refer to.
NUMBERED, REFERENCE = b"&@"

# Version 2 only: an exception with its cause, and the substitutes for its parts.
LINKED_EXCEPTION, STAND_IN, CASELESS_DICT = b"XoD"

# Version 2 only: the number of a string that is a secret, and that the reader must already have.
SECRET = ord("#")

BLOCK_ITEMS = 4096
