"""Indexed datasets, which read only the elements that they give. See `ops.plan.picking`."""
