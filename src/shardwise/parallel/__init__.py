"""The techniques: dp, fsdp, tp, pp and recompute. `apply.py` puts them together."""
