"""The cost model: compute, communication, memory, and the pipeline's timeline.

Costs are kept by segment (see `spec.structure`). `starts` and `stops` are arrays that give many ranges of
segments, so that one numpy call prices every stage that a cut could make.
"""
