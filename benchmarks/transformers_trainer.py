"""Races `with_shardwise(Trainer)` against transformers' Trainer under its own DDP, and prints Markdown.

Run it on a quiet machine. It exits with 1 if the logged losses differ.
"""

from tempfile import TemporaryDirectory

from host_race import STEPS, Run, main, step_end
from links import DEVICES


def train(workload_name: str, layout) -> Run:
    import torch
    import transformers
    from workloads import WORKLOADS

    from shardwise.integrations.transformers import with_shardwise

    workload, ends = WORKLOADS[workload_name](), []

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return workload.loss(model, (inputs["inputs"], inputs["targets"]))

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(step_end())

    rows = [{"inputs": x, "targets": y} for batch in workload.batches for x, y in zip(*batch, strict=True)]
    with TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=len(workload.batches[0][0]) // DEVICES,
            max_steps=STEPS,
            learning_rate=1e-4,
            logging_steps=1,
            save_strategy="no",
            remove_unused_columns=False,
            use_cpu=not torch.cuda.is_available(),
            dataloader_pin_memory=torch.cuda.is_available(),
            disable_tqdm=True,
            report_to="none",
        )
        cls = with_shardwise(Trainer, layout=layout) if layout else Trainer
        trainer = cls(workload.model, args, train_dataset=rows, callbacks=[Clock])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    losses = [log["loss"] for log in trainer.state.log_history if "loss" in log]
    return Run(ends, losses, layout and trainer.plan)


if __name__ == "__main__":
    raise SystemExit(main(__file__, __doc__, train))
