"""Tensor parallelism: layers that hold one shard of their parameters."""
