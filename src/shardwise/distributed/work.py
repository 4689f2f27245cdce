"""Communication that is under way."""

from collections import deque
from collections.abc import Callable


class Work:
    """Keep it, and leave its tensor alone, until `wait` has returned. Waiting twice is harmless."""

    def __init__(self, *steps: Callable[[], object]) -> None:
        self._steps = deque(steps)

    def wait(self) -> None:
        """On a GPU, makes the current stream wait, not the host."""
        while self._steps:
            self._steps.popleft()()
