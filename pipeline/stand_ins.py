"""The name under which a pickle finds the stand-ins of a restored error."""

from ops.storage.stand_ins import CaselessDict, StandIn

__all__ = ["CaselessDict", "StandIn"]
