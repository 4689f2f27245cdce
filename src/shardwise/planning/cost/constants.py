"""Every constant of the cost model. docs/planner.md says how the fitted ones were found."""

# Fitted to published runs on GPUs.
MATMUL_EFFICIENCY = 0.85
"""What a model's matrix products sustain, as a share of the device's best large product."""
ATTENTION_EFFICIENCY = 0.35
"""The same for a fused attention kernel."""
MEMORY_EFFICIENCY = 0.93
"""The share of a data sheet's memory rate that a kernel sustains."""
KERNEL_SECONDS = 2e-6
"""What a GPU loses in each kernel, while it fills and drains."""
LAUNCH_SECONDS = 29e-6
"""What the host needs to issue one operator to a GPU."""

# The runtime's own work on the host, rounded from runs on CPUs.
CPU_OPERATOR_SECONDS = 8e-6
"""What an operator costs on a CPU, apart from its arithmetic."""
COLLECTIVE_SECONDS = 150e-6
"""Starting a collective on a CPU, and waiting for it."""
MESSAGE_SECONDS = 300e-6
"""Describing a pipeline's message, or reading its description."""
RECOMPUTE_SECONDS = 300e-6
"""Keeping and restoring the random state and the inputs of one recomputed unit."""
ACTION_SECONDS = 200e-6
"""Setting up one microbatch's forward or backward."""
REPLAY_SECONDS = 20e-6
"""Standing in for one unit of an earlier stage."""
STEP_SECONDS = 600e-6
"""Splitting the batch, and the bookkeeping around the update."""

CONTEXT_BYTES = 768 * 2**20
"""The CUDA context and the libraries' workspaces."""
COMMUNICATOR_BYTES = 256 * 2**20
"""An estimate of each NCCL communicator's buffers, where they have not been measured."""
MEMORY_MARGIN = 0.08
"""The share added to tensors' bytes for fragmentation and for the estimate's error."""

MEASURED_ERROR = 0.20
COUNTED_ERROR = 0.20
