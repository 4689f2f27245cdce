"""LightningModules as people write them, and a run that records all that a Trainer shows of them."""

import functools
from dataclasses import dataclass, field

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from shardwise.integrations.lightning import ShardwiseStrategy
from tests.awkward import CLASSES, WIDTH
from tests.beside_plain import Network, Residual
from tests.parity import assert_same_update

GLOBAL_ROWS = 8
TOLERANCE = 2e-4


class Classifier(lightning.LightningModule):
    """Its steps call one child."""

    def __init__(self, lr=0.02):
        super().__init__()
        self.save_hyperparameters()
        self.build()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=CLASSES)
        self.seen, self.losses = torchmetrics.SumMetric(), []

    def build(self):
        self.network = Network()

    def scores(self, x):
        return self.network(x)

    def training_step(self, batch, _):
        scores = self.scores(batch[0])
        loss = functional.cross_entropy(scores, batch[1])
        self.accuracy(scores, batch[1])
        self.losses.append(loss.detach())
        self.log("loss", loss, on_epoch=True)
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        self.log("rows", float(len(scores)), on_epoch=True, reduce_fx="sum", sync_dist=True)
        return loss

    def on_train_epoch_end(self):
        self.log("gathered", self.all_gather(torch.stack(self.losses)).float().sum())
        self.losses.clear()

    def validation_step(self, batch, _):
        self.log("val_loss", functional.cross_entropy(self.scores(batch[0]), batch[1]), sync_dist=True)
        self.seen.update(len(batch[0]))
        self.log("seen", self.seen)

    def test_step(self, batch, index):
        self.validation_step(batch, index)

    def predict_step(self, batch):
        return self.scores(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr, eps=0.01)
        steps = self.trainer.estimated_stepping_batches
        self.steps_an_epoch = steps // self.trainer.max_epochs
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, self.steps_an_epoch, gamma=0.7)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class OwnLayers(Classifier):
    """It is the model itself."""

    def build(self):
        self.stem, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.blocks = nn.ModuleList(Residual() for _ in range(3))

    def features(self, x):
        return functools.reduce(lambda x, block: block(x), self.blocks, self.stem(x))

    def forward(self, x):
        return self.head(self.features(x))

    def scores(self, x):
        return self.forward(x)


class LogsInForward(OwnLayers):
    def forward(self, x):
        x = self.features(x)
        if self.training:
            self.log_dict({"spread": x.std(), "largest": x.max().item()})
            if self.global_step == 2:
                self.log("late", x.square().mean())
        return self.head(x)

    def scores(self, x):
        return self(x)


class TwoNetworks(Classifier):
    """Its steps call two children and a loose layer, under one optimizer."""

    def build(self):
        self.encoder, self.decoder = (nn.Sequential(Residual(), Residual()) for _ in range(2))
        self.head = nn.Linear(WIDTH, CLASSES)

    def scores(self, x):
        return self.head(self.decoder(self.encoder(x)))


class Gan(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = nn.Sequential(Residual(), Residual()), Network()

    def forward(self, noise):
        return self.generator(noise)

    def training_step(self, batch, _):
        (generating, judging), real = self.optimizers(), batch[0]
        noise = torch.randn(real.shape).type_as(real)
        self.toggle_optimizer(generating)
        fooling = functional.softplus(-self.critic(self(noise))).mean()
        self.manual_backward(fooling)
        generating.step()
        generating.zero_grad()
        self.untoggle_optimizer(generating)
        self.toggle_optimizer(judging)
        on_real, on_fake = self.critic(real), self.critic(self(noise).detach())
        judged = functional.softplus(-on_real).mean() + functional.softplus(on_fake).mean()
        self.manual_backward(judged)
        self.clip_gradients(judging, 0.5, "norm")
        judging.step()
        judging.zero_grad()
        self.untoggle_optimizer(judging)
        self.log_dict({"fooling": fooling, "judged": judged})

    def validation_step(self, batch, _):
        self.log("val_loss", self.critic(batch[0]).mean())

    def configure_optimizers(self):
        return [torch.optim.Adam(x.parameters(), 0.01, eps=0.01) for x in (self.generator, self.critic)]


class Recorder(Logger):
    name, version = "recorder", 0

    def __init__(self):
        super().__init__()
        self.logged = []

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step):
        self.logged += [(f"{name} at {step}", value) for name, value in sorted(metrics.items())]


def examples(rows, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return TensorDataset(
        torch.randn(rows, WIDTH, generator=generator), torch.randint(CLASSES, (rows,), generator=generator)
    )


def weights_of(module):
    state = module.state_dict().items()
    return {name: x.detach().to("cpu", copy=True) for name, x in state if x.is_floating_point()}


@dataclass
class Run:
    """What a script is given. With no layout it runs on the stock strategy, in one process."""

    layout: str | None
    processes: int = 1
    options: dict = field(default_factory=dict)
    logger: Recorder = field(default_factory=Recorder)

    def trainer(self, **settings):
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
        settings = quiet | {"max_epochs": 2, "log_every_n_steps": 1, "logger": self.logger} | settings
        if self.layout is None:
            return lightning.Trainer(devices=1, **{"accelerator": "cpu"} | settings)
        strategy = ShardwiseStrategy(self.layout, timeout=60, **self.options)
        return lightning.Trainer(strategy=strategy, devices=self.processes, **settings)

    def loader(self, data, **options):
        return DataLoader(data, GLOBAL_ROWS // self.processes, **options)

    def log(self, name, values):
        self.logger.logged += [(name, x) for x in torch.as_tensor(values).flatten().tolist()]

    def fit(self, module, *, shuffle=True, ckpt_path=None, **settings):
        """The last batches are short: 5 rows for training, and 1 for validation."""
        trainer = self.trainer(**settings)
        loaders = self.loader(examples(21), shuffle=shuffle), self.loader(examples(9, seed=1))
        trainer.fit(module, *loaders, ckpt_path=ckpt_path)
        return trainer


@dataclass
class Outcome:
    logged: list
    start: dict
    end: dict
    layouts: dict


def outcome(script, kind, run, *args):
    """`script(run, module, *args)` returns its Trainer."""
    torch.manual_seed(0)
    module = kind()
    start = weights_of(module)
    trainer = script(run, module, *args)
    for parameter in module.parameters():
        assert type(parameter) is nn.Parameter
        assert parameter.is_cpu
    layouts = {name: plan.layout for name, plan in getattr(trainer.strategy, "plans", {}).items()}
    return Outcome(run.logger.logged, start, weights_of(module), layouts)


def assert_alike(found, expected, tolerance=TOLERANCE):
    assert [name for name, _ in found.logged] == [name for name, _ in expected.logged]
    for (name, value), (_, wanted) in zip(found.logged, expected.logged, strict=True):
        assert value == pytest.approx(wanted, rel=tolerance, abs=tolerance / 10), name
    assert_same_update(found.end, expected.end, expected.start, 5 * tolerance)


def check_script(ranks, script, kind, layout, *args, processes=2, tolerance=TOLERANCE, **options):
    """Returns the layout of each network."""
    expected = outcome(script, kind, Run(None), *args)
    assert expected.logged
    for found in ranks(processes, outcome, script, kind, Run(layout, processes, options), *args):
        assert_alike(found, expected, tolerance)
    return found.layouts
