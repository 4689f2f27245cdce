"""Telling NCCL's own failures from a lost rank, and saying what usually causes them."""

import re

_IS_NCCLS = re.compile(r"NCCL ([Ee]rror|communicator|operation)|nccl([A-Z]\w+Error|Invalid)")
_PEER_IS_GONE = re.compile(
    r"remote process exited|ncclRemoteError|Connection (closed|reset)|was aborted|timed out|timeout",
    re.IGNORECASE,
)
_USUAL_CAUSES = {
    r"/dev/shm|shared memory": (
        "The usual cause is a small /dev/shm, which Docker makes 64 MB: start the container with "
        "--shm-size=1g or --ipc=host."
    ),
    r"out of memory|Failed to CUDA calloc": (
        "NCCL found no room on the GPU for its buffers: set a lower memory_limit, or end the other "
        "programs on it."
    ),
    r"invalid device ordinal|peer access": (
        "The usual cause is that a rank cannot see the other GPUs of its host: under Slurm, ask for "
        "--gpus-per-node in place of --gpus-per-task."
    ),
    r"socket[A-Z]|NET/Socket|socket interface": (
        "The usual cause is a network interface that the other hosts cannot reach: set NCCL_SOCKET_IFNAME."
    ),
    r"unhandled system error|ncclSystemError": (
        "The usual causes are a small /dev/shm (start Docker with --shm-size=1g or --ipc=host), and a wrong "
        "network interface (set NCCL_SOCKET_IFNAME)."
    ),
}
"""By the marks in an error, most specific first. torch's own text for any system error mentions sockets."""
_MORE = "For NCCL's own account, start the job with `NCCL_DEBUG=INFO shardwise run --log-dir logs ...`."


def is_nccl_error(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and _IS_NCCLS.search(str(error)) is not None


def is_nccls_own_fault(error: BaseException) -> bool:
    """Otherwise it may only echo the failure of another rank."""
    return is_nccl_error(error) and not _PEER_IS_GONE.search(str(error))


def describe(error: BaseException, rank: int, label: str) -> str:
    """Quotes the error, without the C++ frames that torch may add, and gives its usual cause."""
    said = " ".join(str(error).split("Exception raised from")[0].split())
    cause = next((text for marks, text in _USUAL_CAUSES.items() if re.search(marks, said)), None)
    return "\n".join(filter(None, (f"NCCL failed on rank {rank} in {label}: {said}", cause, _MORE)))
