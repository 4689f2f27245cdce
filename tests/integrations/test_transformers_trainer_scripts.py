"""What scripts do around the trainer: subclasses, callbacks, other calls, launchers and wrong arguments."""

import json
import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
import transformers

import shardwise
from shardwise.errors import InputError, ShardwiseWarning
from shardwise.integrations.transformers import with_shardwise
from tests.integrations import hosts
from tests.integrations.hosts import Outcome, build, stock, trained

FSDP = {"layout": "fsdp=2"}
SHORT = {"max_steps": 2}


def with_class(cls, job=hosts.classifier, **given):
    _, arguments, parts, settings = job(**given)
    return cls, arguments, parts, settings


class Weighted(transformers.Trainer):
    """It changes each batch once, weights the classes, and logs from within its loss."""

    calls = 0

    def training_step(self, model, inputs, num_items_in_batch=None):
        self.calls += 1
        inputs["labels"] = (inputs["labels"] + self.calls) % 3
        return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        weight = torch.tensor([1.0, 2.0, 5.0], device=labels.device)
        loss = torch.nn.functional.cross_entropy(outputs.logits, labels, weight)
        self.log({"mean_logit": outputs.logits.mean().detach(), "own_loss": loss.item()})
        return (loss, outputs) if return_outputs else loss


class OwnPrediction(transformers.Trainer):
    def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
        _, logits, labels = super().prediction_step(model, inputs, False, ignore_keys)
        return logits.max(), logits, labels


class Stream(torch.utils.data.IterableDataset):
    """It can be read only once."""

    def __init__(self):
        self.rows = iter(hosts.tokenized(0))

    def __iter__(self):
        return self.rows


def translation():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=32, dropout_rate=0, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    rows = [row | {"labels": row["input_ids"][::-2]} for row in hosts.tokenized(0)]
    parts = {
        "model": model,
        "train_dataset": rows,
        "eval_dataset": rows[:10],
        "data_collator": transformers.DataCollatorForSeq2Seq(hosts.tokenizer(), model),
        "compute_metrics": lambda prediction: {"generated": prediction.predictions.clip(0).sum()},
    }
    settings = {"predict_with_generate": True, "generation_max_length": 5}
    return transformers.Seq2SeqTrainer, transformers.Seq2SeqTrainingArguments, parts, settings


def experts():
    """Its router's loss mixes rows."""
    cls, arguments, parts, _ = hosts.sft()
    config = transformers.MixtralConfig(**hosts.SIZES, num_key_value_heads=2, num_local_experts=4)
    parts["model"] = transformers.MixtralForCausalLM(config)
    return cls, arguments, parts, {"router_aux_loss_coef": 0.1, "gradient_accumulation_steps": 2}


def changed_packs():
    """A pack that has been changed cannot be collated again, nor sliced."""
    cls, *rest = hosts.JOBS["sft-padding-free"]()

    class Masking(cls):
        def training_step(self, model, inputs, num_items_in_batch=None):
            inputs["labels"][:, :9] = -100
            return super().training_step(model, inputs, num_items_in_batch)

    return Masking, *rest


def two_tasks():
    from sentence_transformers.sentence_transformer import losses

    cls, arguments, parts, settings = hosts.sentences()
    pairs, model = parts.pop("eval_dataset"), parts["model"]
    scored = parts["train_dataset"].add_column("score", [number / hosts.ROWS for number in range(hosts.ROWS)])
    parts["train_dataset"] = parts["eval_dataset"] = {"pairs": pairs, "scored": scored}
    parts["loss"] = {"pairs": parts["loss"], "scored": losses.CosineSimilarityLoss(model)}
    return cls, arguments, parts, settings | {"multi_dataset_batch_sampler": "round_robin"}


SCRIPTS = {
    "own loss": (partial(with_class, Weighted), {}),
    "own prediction": (partial(with_class, OwnPrediction), {}),
    "stream": (lambda: hosts.causal(train_dataset=Stream()), {}),
    "model_init": (lambda: hosts.causal(model=None, model_init=lambda: hosts.llama()), {}),
    "label smoothing": (hosts.causal, {"label_smoothing_factor": 0.1, "eval_on_start": True}),
    "by length": (hosts.causal, {"train_sampling_strategy": "group_by_length", "max_grad_norm": 0}),
    "generation": (translation, {}),
    "experts": (experts, {}),
    "changed packs": (changed_packs, {}),
    "two tasks": (two_tasks, {}),
}


@pytest.mark.sweep(every=10)
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_matches_its_stock_run(ranks, tmp_path, name):
    job, settings = SCRIPTS[name]
    wanted = trained(job, tmp_path, **SHORT | settings)
    for outcome in ranks(2, trained, job, tmp_path, FSDP, **SHORT | settings):
        outcome.check(wanted)


@pytest.mark.corner
def test_an_idle_rank_gets_the_logs_and_the_weights(ranks, tmp_path):
    for outcome in ranks(2, trained, "sft", tmp_path, {"layout": "single,microbatches=2"}):
        outcome.check(stock("sft"))


class Sampler(transformers.TrainerCallback):
    """It calls the model, evaluates from within a callback, and halves the rate just before an update."""

    def __init__(self, trainer):
        self.trainer, self.seen = trainer, []

    def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
        for group in optimizer.param_groups:
            group["lr"] /= 2

    def on_step_end(self, args, state, control, **kwargs):
        tokens = torch.tensor([[5, 6, 7]], device=args.device)
        self.seen.append(kwargs["model"](tokens).logits.sum().item())
        if state.global_step == 1:
            self.seen.append(self.trainer.evaluate()["eval_loss"])
        control.should_training_stop = state.global_step == 2


def a_whole_script(folder, options=None):
    trainer = build("causal", folder, options)
    trainer.add_callback(sampler := Sampler(trainer))
    trainer.train()
    prediction = trainer.predict(hosts.tokenized(2))
    return Outcome.of(trainer), sampler.seen, prediction


def test_callbacks_get_the_whole_model_and_predict_works_after_training(ranks, tmp_path):
    wanted, wanted_seen, wanted_prediction = a_whole_script(tmp_path)
    for outcome, seen, prediction in ranks(2, a_whole_script, tmp_path, FSDP):
        outcome.check(wanted)
        assert seen == pytest.approx(wanted_seen, rel=1e-4)
        np.testing.assert_allclose(prediction.predictions, wanted_prediction.predictions, atol=1e-4)
        np.testing.assert_array_equal(prediction.label_ids, wanted_prediction.label_ids)
        assert prediction.metrics["test_loss"] == pytest.approx(
            wanted_prediction.metrics["test_loss"], rel=1e-4
        )


@pytest.mark.corner
def test_a_trainer_predicts_without_labels_and_trains_twice(ranks, tmp_path):
    def run(options=None):
        trainer = build("classifier", tmp_path, options, eval_strategy="no", **SHORT)
        logits = trainer.predict(hosts.tokenized(2)).predictions
        trainer.train()
        trainer.train()
        return logits, Outcome.of(trainer)

    (logits, outcome), (wanted_logits, wanted) = ranks(2, run, FSDP)[1], run()
    np.testing.assert_allclose(logits, wanted_logits, atol=1e-5)
    outcome.check(wanted)


@pytest.mark.corner
@pytest.mark.parametrize("launcher", ["shardwise run --devices 2", "torch.distributed.run --standalone"])
def test_a_launched_script_matches(tmp_path, launcher):
    script = tmp_path / "train.py"
    script.write_text(
        "import sys, json, shardwise\n"
        "from tests.integrations.hosts import trained\n"
        "outcome = trained('causal', sys.argv[1], {}, save_strategy='steps', dataloader_num_workers=1)\n"
        "if shardwise.is_main():\n"
        "    open(sys.argv[1] + '/logs.json', 'w').write(json.dumps(outcome.logs))\n"
    )
    ranks = ["--nproc-per-node=2", "--local-addr=127.0.0.1"] * launcher.startswith("torch")
    path = os.pathsep.join([str(hosts.ROOT), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", *launcher.split(), *ranks, script, tmp_path]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True, timeout=240)
    weights = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4").state_dict()
    Outcome(json.loads((tmp_path / "logs.json").read_text()), weights).check(stock("causal"))


class OwnBackward(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model, self._prepare_inputs(inputs))
        loss.backward()
        return loss.detach()


class Freezer(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        model.lm_head.requires_grad_(False)

    def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
        self.gradient = optimizer.param_groups[0]["params"][0].grad


def test_a_step_of_the_scripts_own_is_refused_before_an_update(ranks, tmp_path):
    job = partial(with_class, OwnBackward, lambda: hosts.causal(model=hosts.llama().to(shardwise.device())))
    with pytest.raises(InputError, match="training_step of its own"):
        ranks(2, trained, job, tmp_path, {})


def test_a_callback_is_told_what_it_cannot_do(ranks, tmp_path):
    def run():
        with (
            pytest.warns(ShardwiseWarning, match="on_pre_optimizer_step will find no gradients"),
            pytest.raises(InputError, match=r"lm_head\.weight was frozen"),
        ):
            trained(partial(hosts.causal, callbacks=[Freezer]), tmp_path, {"layout": "single"})

    ranks(1, run)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("deepspeed", "zero3.json"),
        ("fsdp", True),
        ("auto_find_batch_size", True),
        ("bf16_full_eval", True),
        ("dataloader_in_order", False),
        ("optim", "adalomo"),
        ("torch_compile_mode", "max-autotune"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused(tmp_path, name, value):
    args = transformers.TrainingArguments(tmp_path)
    setattr(args, name, value)  # Some would need their library to be installed.
    with pytest.raises(InputError, match=f"cannot honour the training argument .*{name}"):
        with_shardwise(transformers.Trainer)(hosts.llama(), args)


def test_only_a_trainer_class_is_taken():
    with pytest.raises(InputError, match="or a subclass of it"):
        with_shardwise(torch.nn.Linear)
    with pytest.raises(InputError, match="already"):
        with_shardwise(with_shardwise(transformers.Trainer))


@pytest.mark.parametrize("change", ["removed", "other arguments", "no longer called"])
def test_a_moved_hook_names_the_versions_that_work(monkeypatch, change):
    if change == "removed":
        monkeypatch.delattr(transformers.Trainer, "_clip_grad_norm")
    elif change == "other arguments":
        monkeypatch.setattr(transformers.Trainer, "_clip_grad_norm", lambda self, parameters: None)
    else:
        monkeypatch.setattr(transformers.Trainer, "_run_epoch", lambda self: None)
    with pytest.raises(InputError, match=r"_clip_grad_norm.* It works with transformers 5\.27, accelerate"):
        with_shardwise(transformers.Trainer)
