"""Operators on blocks of columns, so that rows on their way to `batch` never become objects.

A block travels as one element: a pull gives one, and its `n` is a hint of how many rows are wanted.
Each stage here gives the rows, the failures and the order of its operator's usual stage, and
`tests/plan/test_columns.py` compares the two.
"""
