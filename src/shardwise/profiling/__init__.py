"""What the planner needs to know: a model's costs as a `Profile`, and the machine's rates as a `Cluster`.

`measured` profiles a model on a job's own ranks, and `offline` for devices that are not at hand. Both run it
through `unit_runner`, watched by `counter` for operators and memory, or by `timing` for seconds.
"""
