"""From a Profile and a Cluster to a Plan. Pure: no torch, no clock.

`planner` is the way in. `search` takes the layouts that `candidates` lists and `rules` allows, and orders
them by `estimates`. For the most promising, `stages` places the pipeline's cuts, and `pricing` simulates a
step with the formulas in `cost`. `explain` and `no_fit` put the outcome in words.

A layout's *fullness* is its fullest device's peak memory over that device's limit: it fits up to 1.
"""
