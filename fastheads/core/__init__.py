"""Conventions for sizes, dtypes, layouts and boxes, which every layer shares."""
