"""Clusters from text, files and the catalogue. No torch."""
