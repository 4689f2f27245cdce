"""Seeded random jobs, whose losses are composed of operators that treat rows alone or mix them.

A term is `outer(reduction(measure(transforms(features))))`. Features have the shape (rows, length, WIDTH).
A term, or one transform in a term or a block, may start at a later step than the first.
"""

import random
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

WIDTH, BLOCKS, STEPS, IGNORED = 4, 3, 4, -100


def _positions(x):
    return torch.arange(len(x), device=x.device)


def _flat(x):
    return x.flatten(0, 1)


def _zero_padding(h, batch):
    h = h.clone()
    h[~batch["mask"]] = 0
    return h


def _overwrite_first_row(h, _):
    h = h.clone()
    h[0] = h[-1] * 0.5
    return h


def _fill_a_buffer(h, _):
    out = torch.zeros(h.shape, dtype=h.dtype, device=h.device)
    out[:, 1:] = h[:, :-1]
    return out + h


def _add_class_sums(h, batch):
    return h + 0.2 * h.new_zeros(WIDTH, *h.shape[1:]).index_add(0, batch["group"], h)[batch["group"]]


def _clamp_gradient(h, _):
    h = h.clone()
    if h.requires_grad:
        h.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return h


TRANSFORMS = {
    "tanh": lambda h, _: h.tanh(),
    "softmax": lambda h, _: h.softmax(-1),
    "layer norm": lambda h, _: functional.layer_norm(h, (WIDTH,)),
    "normalize": lambda h, _: functional.normalize(h + 0.1, dim=-1),
    "cumsum in time": lambda h, _: h.cumsum(1) / 2,
    "roll in time": lambda h, _: h + h.roll(1, 1),
    "centre in time": lambda h, _: h - 0.5 * h.mean(1, keepdim=True),
    "attention": lambda h, _: (h @ h.mT).softmax(-1) @ h,
    "einsum in a row": lambda h, b: torch.einsum("btd,bsd,bse->bte", h, b["x"], h) / 8,
    "time first": lambda h, _: h.transpose(0, 1).cumsum(0).transpose(0, 1),
    "flattened": lambda h, _: _flat(h).log_softmax(1).view_as(h),
    "halves of features": lambda h, _: torch.cat(h.chunk(2, -1)[::-1], -1),
    "sort features": lambda h, _: h.sort(-1).values,
    "pooling": lambda h, _: functional.avg_pool1d(h.mT, 3, 1, 1).mT,
    "masked fill": lambda h, b: h.masked_fill(~b["mask"][..., None], 0.3),
    "zero padding": _zero_padding,
    "fill a buffer": _fill_a_buffer,
    "row weights": lambda h, b: h * b["weight"][:, None, None],
    "own token": lambda h, b: h + h[_positions(h), b["group"] % h.shape[1]][:, None],
}
MIXING_TRANSFORMS = {
    "centre": lambda h, _: h - 0.5 * h.mean(0),
    "standardise": lambda h, _: h / (h.var(correction=0) + 0.1).sqrt(),
    "detached maximum": lambda h, _: h / (1 + h.detach().abs().amax()),
    "flip": lambda h, _: 0.7 * h + 0.3 * h.flip(0),
    "roll": lambda h, _: h * h.roll(1, 0).sigmoid(),
    "cumsum": lambda h, _: h.cumsum(0) / 3,
    "softmax over rows": lambda h, _: h * h.softmax(0),
    "softmax by negative dim": lambda h, _: h * h.softmax(-3),
    "first row": lambda h, _: h + 0.3 * h[:1],
    "overwrite first row": _overwrite_first_row,
    "position": lambda h, _: h + 0.1 * _positions(h)[:, None, None],
    "number of rows": lambda h, _: h * len(h) / 6,
    "attention over rows": lambda h, _: ((x := h.flatten(1)) @ x.T / 9).softmax(1).mm(x).view_as(h),
    "roll of tokens": lambda h, _: h + _flat(h).roll(1, 0).view_as(h),
    "view as time first": lambda h, _: h + h.reshape(h.shape[1], len(h), WIDTH).transpose(0, 1),
    "permutation": lambda h, b: h + 0.5 * h[b["weight"].argsort(stable=True)],
    "class sums": _add_class_sums,
    "number in Python": lambda h, b: h * (0.5 + b["weight"].max().item()),
    "branch on a mean": lambda h, b: h.sin() if b["weight"].mean() > 1 else h,
    "branch on any": lambda h, b: h.cos() if (b["weight"] > 1.4).any() else h,
    "gradient hook": _clamp_gradient,
}
MEASURES = {
    "square": lambda h, _: h.square().mean(-1),
    "error": lambda h, b: functional.smooth_l1_loss(h, b["x"], reduction="none").sum(-1),
    "classes": lambda h, b: functional.cross_entropy(h.mT, b["labels"].clamp(min=0), reduction="none"),
    "gathered": lambda h, b: -h.log_softmax(-1).gather(-1, b["labels"].clamp(min=0)[..., None])[..., 0],
    "logsumexp": lambda h, _: h.logsumexp(-1).square(),
    "hinge": lambda h, _: (h[..., 0] - h[..., 1]).relu(),
}


def _logits(v):
    return torch.stack([v, -v, v.sin(), v.cos()], -1)


def _class_loss(v, batch, **options):
    return functional.cross_entropy(_flat(_logits(v)), batch["labels"].flatten(), **options)


REDUCTIONS = {
    "mean": lambda v, _: v.mean(),
    "sum": lambda v, _: v.sum() / 20,
    "mean of rows' sums": lambda v, _: v.sum(1).mean(),
    "sum of columns' means": lambda v, _: v.mean(0).sum(),
    "sum over len": lambda v, _: v.sum() / len(v),
    "sum over numel": lambda v, _: v.sum() / v.numel(),
    "masked mean": lambda v, b: (v * b["mask"]).sum() / b["mask"].sum(),
    "clamped count": lambda v, b: (v * b["rare"]).sum() / b["rare"].sum().clamp(min=1),
    "guarded count": lambda v, b: (v * b["rare"]).sum() / (b["rare"].sum().to(v.dtype) + 1e-9),
    "selected mean": lambda v, b: v[b["mask"]].mean(),
    "selected sum": lambda v, b: v.masked_select(b["rare"]).sum() / 5,
    "mean of rows' means": lambda v, b: ((v * b["mask"]).sum(1) / b["mask"].sum(1).clamp(min=1)).mean(),
    "weighted mean": lambda v, b: (v.mean(1) * b["weight"]).sum() / b["weight"].sum(),
    "nanmean": lambda v, b: v.masked_fill(~b["mask"], torch.nan).nanmean(),
    "ignored labels": _class_loss,
    "class weights": lambda v, b: _class_loss(v, b, weight=v.new_tensor([1, 2, 0.5, 3])),
    "batchmean": lambda v, _: functional.kl_div(
        v.log_softmax(1), v.detach().sigmoid(), reduction="batchmean"
    ),
    "batchmean, time first": lambda v, _: functional.kl_div(
        -v.T, v.T.detach().sigmoid(), reduction="batchmean"
    ),
}
MIXING_REDUCTIONS = {
    "maximum": lambda v, _: v.max(),
    "hardest half": lambda v, _: v.sum(1).topk((len(v) + 1) // 2).values.mean(),
    "logsumexp": lambda v, _: v.flatten().logsumexp(0),
    "variance": lambda v, _: v.var(),
    "norm": lambda v, _: (v + 0.1).norm(),
    "dice": lambda v, b: 1 - 2 * (v.sigmoid() * b["mask"]).sum() / (v.sigmoid().sum() + b["mask"].sum()),
    "contrastive": lambda v, _: functional.cross_entropy(v.tanh() @ v.cos().T, _positions(v)),
    "product of means": lambda v, b: (v.mean(0) * b["mask"].to(v.dtype).mean(0)).sum(),
    "normalised mask": lambda v, b: (v * (b["mask"] / b["mask"].to(v.dtype).mean())).mean(),
    "count plus one": lambda v, b: (v * b["mask"]).sum() / (b["mask"].sum() + 1),
    "count of at least three": lambda v, b: (v * b["rare"]).sum() / b["rare"].sum().clamp(min=3),
    "count in Python": lambda v, b: (v * b["rare"]).sum() / max(1, int(b["rare"].sum())),
    "columns' counts": lambda v, b: ((v * b["mask"]).sum(0) / b["mask"].sum(0).clamp(min=1)).mean(),
    "sum over len squared": lambda v, _: v.sum() / len(v) / len(v),
    "mean times len": lambda v, _: v.mean() * len(v) / 6,
    "mean of each group": lambda v, b: sum(v[b["group"] == each].mean() for each in b["group"].unique()),
    "only if any": lambda v, b: v[b["rare"]].mean() if b["rare"].any() else v.sum() * 0,
    "every other row": lambda v, _: v[::2].mean(),
    "above the mean": lambda v, _: (v * (v >= v.mean() - 1e-3)).mean(),
}
OUTERS = {"plain": lambda x: x, "scaled": lambda x: 0.3 * x, "shifted": lambda x: 1 + x / 2}
MIXING_OUTERS = {
    "root": lambda x: (x.square() + 0.1).sqrt(),
    "hinge": lambda x: (x - 1).relu() + 0.1 * x,
    "clamped": lambda x: x.clamp(min=1) + 0.1 * x,
    "balanced": lambda x: x / (x.detach().abs() + 0.5),
}
_TRANSFORMS = TRANSFORMS | MIXING_TRANSFORMS


@dataclass(frozen=True)
class Term:
    start: int
    depth: int
    """Which block's output it takes. The last is the head's."""
    transforms: tuple[tuple[str, int], ...]
    """Each with the step at which it starts."""
    measure: str
    reduction: str
    outer: str


class Block(nn.Module):
    def __init__(self, transform):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.transform = transform

    def forward(self, h, batch):
        return h + self.down(self.up(self.transform(h, batch)).tanh())


class Model(nn.Module):
    def __init__(self, transforms):
        super().__init__()
        self.stem, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(map(Block, transforms))

    def forward(self, batch):
        features = [self.stem(batch["x"])]
        for block in self.blocks:
            features.append(block(features[-1], batch))
        return [*features[1:], self.head(features[-1])]


class Job:
    """With `mixes=False`, every operator is row-wise. The script sets `step` between steps."""

    def __init__(self, seed, *, mixes=True, late=True):
        self.seed, self.step = seed, 0
        self._random, self._late = random.Random(seed), late
        # Mostly one mixing operator or none, since a second would hide a fault with the first.
        self._mixing_chance = self._random.choice([0.05, 0.1, 0.25]) * mixes
        draw = self._random
        self.inner = [self._transforms(draw.random() < 0.25) for _ in range(BLOCKS)]
        self.terms = [self._term(is_first=not number) for number in range(draw.randint(1, 3))]
        self.example_kind = draw.choice(["ordinary", "zeros", "unpadded", "one row repeated"])
        self.rows = [draw.choice([1, 2, 3, 5, 6, 7, 8]) for _ in range(STEPS)]

    def __repr__(self):
        return f"Job({self.seed}: {self.example_kind} example, rows {self.rows}, {self.inner}, {self.terms})"

    def model(self):
        def in_block(transforms):
            return lambda h, batch: self._transformed(transforms, h, batch)

        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.seed)
            return Model(map(in_block, self.inner)).double()

    def loss(self, model, batch):
        features, total = model(batch), 0
        for term in self.terms:
            if self.step >= term.start:
                h = self._transformed(term.transforms, features[term.depth], batch)
                value = (REDUCTIONS | MIXING_REDUCTIONS)[term.reduction](
                    MEASURES[term.measure](h, batch), batch
                )
                total = total + (OUTERS | MIXING_OUTERS)[term.outer](value)
        return total

    def batch(self, rows, step):
        """Some rows have no token that counts, and some batches no rare one."""
        generator = torch.Generator().manual_seed(self.seed * 100 + step)
        length = (5, 3, 4)[step % 3]

        def uniform(*shape):
            return torch.rand(shape, generator=generator, dtype=torch.float64)

        mask = uniform(rows, length) < uniform(rows, 1) * 1.4 - 0.3
        mask[int(uniform() * rows), 0] = True
        return {
            "x": 4 * uniform(rows, length, WIDTH) - 2,
            "mask": mask,
            "rare": uniform(rows, length) < 0.2 * uniform(),
            "labels": (WIDTH * uniform(rows, length)).long().masked_fill(~mask, IGNORED),
            "weight": 0.5 + uniform(rows),
            "group": (WIDTH * uniform(rows)).long(),
        }

    def example(self):
        batch = self.batch(8, 99)
        if self.example_kind == "ordinary":
            return batch
        full = torch.ones_like(batch["mask"])
        batch |= {"mask": full, "rare": full.clone(), "labels": batch["labels"].clamp(min=0)}
        if self.example_kind == "zeros":
            batch |= {key: torch.zeros_like(batch[key]) for key in ("x", "labels", "group")}
            return batch | {"weight": torch.ones_like(batch["weight"])}
        return batch if self.example_kind == "unpadded" else {k: x[[0] * 8] for k, x in batch.items()}

    def _transformed(self, transforms, h, batch):
        for name, start in transforms:
            if self.step >= start:
                h = _TRANSFORMS[name](h, batch)
        return h

    def _choice(self, row_wise, mixing):
        return self._random.choice(list(mixing if self._random.random() < self._mixing_chance else row_wise))

    def _start(self):
        return self._random.choice([0, 0, 1, 2]) * self._late

    def _transforms(self, count):
        return tuple((self._choice(TRANSFORMS, MIXING_TRANSFORMS), self._start()) for _ in range(count))

    def _term(self, *, is_first):
        return Term(
            start=0 if is_first else self._start(),
            depth=BLOCKS if is_first else self._random.randint(0, BLOCKS),
            transforms=self._transforms(self._random.randint(0, 2)),
            measure=self._random.choice(list(MEASURES)),
            reduction=self._choice(REDUCTIONS, MIXING_REDUCTIONS),
            outer=self._choice(OUTERS, MIXING_OUTERS),
        )
