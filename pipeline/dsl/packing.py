"""The operators that fill rows and batches with elements of uneven size."""

from __future__ import annotations

from pipeline.dsl.base import Base, T


class Packing(Base[T]):
    pass
