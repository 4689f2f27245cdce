"""Ranks, their devices, and the process groups that join them."""
