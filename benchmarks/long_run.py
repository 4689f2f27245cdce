"""Does memory stay flat? Trains a small transformer on batches of changing shape, and prints Markdown.

It starts to watch after 1,000 steps, once torch's record of its last 2,000 collectives is full. Exit status 1
if any rank's own resident memory then grows by more than 1%.
"""

import argparse

import psutil
import torch
from peers_report import table
from torch import nn

import shardwise
from shardwise.distributed.world import world

LAYOUTS = ("dp=2", "fsdp=2", "pp=2,microbatches=2")
WARM_UP_STEPS = 1000
TOLERANCE = 0.01


def resident_bytes(layout: str, steps: int) -> tuple[int, int]:
    """Early and at the end, on the rank that grew most."""

    def batch(step: int) -> torch.Tensor:
        return torch.randn(
            8 - step % 3, 16 - step % 7, 64, generator=torch.Generator().manual_seed(abs(step))
        )

    def loss(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(model(rows), rows)

    model = nn.Sequential(*(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(2)))
    optimizer, seen = torch.optim.AdamW(model.parameters()), []
    with shardwise.Trainer(
        model, optimizer, loss, batch(0), layout=layout, clip_norm=1.0, ema=0.99
    ) as trainer:
        for step in range(-WARM_UP_STEPS, steps + 1):
            trainer.step(batch(step))
            if step in (0, steps):
                seen.append((usage := psutil.Process().memory_info()).rss - usage.shared)
    return max(world().all_gather_object("resident", tuple(seen)), key=lambda pair: pair[1] - pair[0])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    steps = max(parser.parse_args().steps, 1)
    found = {layout: shardwise.spawn(resident_bytes, layout, steps, devices=2) for layout in LAYOUTS}
    rows = [[f"`{layout}`", *(f"{size / 2**20:.1f} MiB" for size in pair)] for layout, pair in found.items()]
    print(table(["Layout", "Warmed up", f"{steps:,} steps later"], rows))
    return int(any(late > early * (1 + TOLERANCE) for early, late in found.values()))


if __name__ == "__main__":
    raise SystemExit(main())
