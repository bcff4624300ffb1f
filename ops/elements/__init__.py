"""Plain synchronous code for elements: their structure, batches, specs and random draws."""

from ops.elements.collate import Piece, concatenate, is_numeric, leaf_array, stack
from ops.elements.padding import as_shapes, pad, pad_and_stack
from ops.elements.spec import PartialShape, Spec, conform, fits_shape, spec_of
