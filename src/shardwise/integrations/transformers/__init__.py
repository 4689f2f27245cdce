"""What is particular to transformers' models."""
