"""Python imports this as it starts, which carries the simulator into every process that `run` leads to."""

import os
import traceback

if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
    try:
        import simgpu  # noqa: F401
    except Exception:
        traceback.print_exc()
        os._exit(1)  # Python would go on, and the CPU would pass for a GPU.
