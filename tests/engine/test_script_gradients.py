"""Parameters outside the optimizer, and tensors outside the model."""

import pytest
import torch
from torch import nn, optim

import shardwise
from shardwise.distributed.world import world
from shardwise.errors import InputError, LayoutError
from tests.awkward import AWKWARD
from tests.parity import assert_same_update, check_parity, weights_of

ROWS = (7, 5, 1, 6)


class Job:
    """A loss over counted labels. Only the script knows its `shift`, `centres` and `temperature`."""

    def __init__(self, outside_seed=0, is_shifted=False):
        torch.manual_seed(0)
        blocks = (nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)) for _ in range(2))
        self.model = nn.Sequential(*blocks, nn.Linear(8, 4))
        self.batches = [(torch.randn(rows, 3, 8), torch.randint(-1, 4, (rows, 3))) for rows in ROWS]
        torch.manual_seed(outside_seed)
        self.shift = torch.randn(8, requires_grad=is_shifted)
        self.shift = self.shift if is_shifted else torch.zeros(8)
        self.centres, self.temperature = nn.Embedding(5, 4, sparse=True), nn.Parameter(torch.rand(()) + 1)
        self.outside = [x for x in (self.shift, self.centres.weight, self.temperature) if x.requires_grad]

    def loss(self, model, batch):
        x, labels = batch
        logits = model(x + self.shift) * self.temperature + self.centres(labels + 1)
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=-1)

    def optimizers(self, *, on_head):
        own = self.model[:-1] if on_head else self.model
        others = [*self.outside, *(self.model[-1].parameters() if on_head else ())]
        return optim.SGD(own.parameters(), 0.1, momentum=0.9), optim.SGD(others, 0.2)

    def trainer(self, optimizer, layout, **options):
        return shardwise.Trainer(self.model, optimizer, self.loss, self.batches[0], layout=layout, **options)


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    ("layout", "on_head"),
    [
        ("dp=2,zero=1,microbatches=2", True),
        ("single", True),
        ("pp=2,microbatches=2", False),
        ("tp=2", False),
        ("fsdp=2,recompute=1", False),
    ],
)
def test_a_second_optimizer_gets_one_devices_gradients(ranks, layout, on_head):
    def train():
        plain, job = Job(0, layout != "tp=2"), Job(world().rank, layout != "tp=2")
        start = weights_of(plain.model)
        (plain_first, plain_second), (first, second) = (x.optimizers(on_head=on_head) for x in (plain, job))
        with job.trainer(first, layout, clip_norm=0.2) as trainer:
            for step, batch in enumerate(job.batches):
                parts = job.batches[:2] if step == 3 else [batch]
                plain_first.zero_grad()
                for part in parts:
                    plain.loss(plain.model, part).backward()
                    trainer.backward(part) if step == 3 else trainer.gradients(part)
                nn.utils.clip_grad_norm_(plain.model.parameters(), 0.2)
                plain_first.step()
                trainer.update() if step == 3 else trainer.step(batch)
                trainer.evaluate([batch])
                for optimizer in (plain_second, second) if step % 2 else ():  # So gradients add up, too.
                    optimizer.step()
                    optimizer.zero_grad()
        torch.testing.assert_close(job.outside, plain.outside)
        assert_same_update(weights_of(job.model), weights_of(plain.model), start, 1e-4)

    ranks(2, train)


@pytest.mark.parametrize("layout", ["dp=2,zero=1", "fsdp=2"])
def test_clipping_counts_parameters_outside_the_optimizer(ranks, layout):
    def head_only(model):
        optimizer = optim.SGD(model.head.parameters(), 0.1)
        optimizer.zero_grad = model.zero_grad
        return optimizer

    ranks(2, lambda: check_parity(AWKWARD["Stack"], layout, optimizer=head_only, ema=0.9))


@pytest.mark.parametrize("clip_norm", [None, 1.0])
def test_a_gradient_that_the_script_cannot_have_is_refused(ranks, clip_norm):
    def train():
        job = Job(is_shifted=True)
        first, second = job.optimizers(on_head=True)
        with pytest.raises(LayoutError, match=r"another optimizer holds 2\.weight"):
            job.trainer(first, "fsdp=2")
        del second
        with pytest.raises(LayoutError, match=r"shape \(8,\) that requires a gradient"):
            job.trainer(first, "tp=2")
        with job.trainer(first, "fsdp=2", clip_norm=clip_norm) as trainer:
            trainer.backward(job.batches[0])
            with pytest.raises(InputError, match=r"only trainer\.update\(\) sums it"):
                optim.SGD([job.temperature]).step()
            trainer.update()
            late = optim.SGD(job.model[-1].parameters())
            with pytest.raises(InputError, match=r"Add (it|the parameter) to the optimizer"):
                job.model[-1].weight.grad.data.norm()
            with pytest.raises(InputError):
                late.step()
            late.zero_grad(set_to_none=False)
            assert not trainer.step(job.batches[1]).skipped

    ranks(2, train)


def test_a_tensor_that_the_loss_uses_only_later_is_refused_before_the_update(ranks):
    def train():
        job = Job()
        late = torch.ones((), requires_grad=True)
        with job.trainer(job.optimizers(on_head=False)[0], "dp=2") as trainer:
            trainer.step(job.batches[0])
            job.temperature = late
            with pytest.raises(InputError, match="did not use at set-up"):
                trainer.step(job.batches[2])  # One rank has no rows.
            assert trainer.steps == 1

    ranks(2, train)


def test_a_contrastive_loss_trains_its_temperature(ranks):
    class Contrastive(Job):
        def loss(self, model, batch):
            features = model(batch[0])
            logits = features[:, 0] @ features[:, 1].T * self.temperature
            return nn.functional.cross_entropy(logits, torch.arange(len(logits)))

    def train():
        plain, job = Contrastive(), Contrastive()
        plain.loss(plain.model, plain.batches[0]).backward()
        with job.trainer(job.optimizers(on_head=False)[0], "dp=2,microbatches=2") as trainer:
            trainer.step(job.batches[0])
        torch.testing.assert_close(job.temperature.grad, plain.temperature.grad, rtol=1e-4, atol=0)

    ranks(2, train)
