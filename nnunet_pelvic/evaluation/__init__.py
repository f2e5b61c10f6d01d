"""Geometry, dose, statistics, ratings and the report."""
