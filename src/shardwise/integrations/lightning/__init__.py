"""`ShardwiseStrategy`, for `lightning.Trainer(strategy=...)`."""

from shardwise.integrations.lightning.versions import check_lightning

check_lightning()  # Before the imports that would fail with no advice.

from shardwise.integrations.lightning.strategy import ShardwiseStrategy  # noqa: E402

__all__ = ["ShardwiseStrategy"]
