"""Launching one process a device, and stopping them all.

`script` (for `shardwise run`) and `spawn` both call `job.run_job`. That runs an `agent` on each host, which
joins the others in a `rendezvous` and starts the `workers`. Each worker begins in `rank.run_rank`.
"""
