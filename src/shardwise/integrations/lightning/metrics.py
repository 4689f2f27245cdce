"""Every rank's metrics have seen the whole batch, so adding them up would count each row many times."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from torchmetrics import Metric

from shardwise.model.unoptimized import live_objects


@contextmanager
def metrics_unsynced() -> Iterator[None]:
    """A metric that still holds rows at the end stays so, since the script may compute it later."""
    warnings.filterwarnings("ignore", r"It is recommended to use `self\.log\(.*sync_dist=True")
    sync = Metric.sync
    Metric.sync = _nothing
    try:
        yield
    finally:
        Metric.sync = sync
        for metric in live_objects(Metric):
            if getattr(metric, "update_called", False):
                metric.distributed_available_fn = bool  # It gives False, and pickles without shardwise.


def _nothing(*_args: object, **_kwargs: object) -> None:
    pass
