"""The cost model: compute, communication, memory, and the pipeline's timeline."""
