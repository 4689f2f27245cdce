"""*Plain replicas*: the layouts that leave every rank the whole model, and so serve any script."""

from shardwise.spec.layout import Layout

USE_REPLICAS = "Plain replicas can: layout='dp=N,zero=0,microbatches=1'."


def is_replicated(layout: Layout, ranks: int) -> bool:
    return layout.microbatches == 1 and (layout.devices == 1 or (layout.dp == ranks and not layout.zero))


def replicated_layouts(ranks: int) -> tuple[str, ...]:
    return f"dp={ranks},zero=0,microbatches=1", "single,microbatches=1"
