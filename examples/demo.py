"""Fine-tunes a pretrained language model on real text, and exports a folder that `from_pretrained` loads.

    shardwise run --devices 2 examples/demo.py [--text FILE]

The text is Python's own language reference, unless a file is named.
"""

import argparse
import re
import time
from itertools import chain, islice, repeat
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import shardwise

HELD_OUT_ROWS = 16


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=Path, help="a UTF-8 text file to train on")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name, or a folder")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--seq-len", type=int, default=64)
    parser.add_argument("--precision", help="default: bf16 on GPUs that have it, and otherwise fp32")
    parser.add_argument("--out", type=Path, default=Path("out/demo"))
    return parser.parse_args()


def read_text(path):
    if path is None:
        # Some topics repeat whole paragraphs, which would leak into the held-out rows.
        paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
        return "\n".join(re.sub(r"\s+|[-=*+]{4,}", " ", paragraph).strip() for paragraph in paragraphs)
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"Cannot read {path} as UTF-8 text: {error}") from None


def split_rows(tokens, options):
    """Rows to train on, and rows that only the evaluation sees."""
    rows = torch.tensor(tokens[: len(tokens) // options.seq_len * options.seq_len]).view(-1, options.seq_len)
    if len(rows) <= options.batch_size:
        raise SystemExit(
            f"The text has {len(tokens)} tokens of the {(options.batch_size + 1) * options.seq_len} needed. "
            "Name a longer one, or lower --batch-size or --seq-len."
        )
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    held_out = min(HELD_OUT_ROWS, len(rows) - options.batch_size, 1 + len(rows) // 10)
    return rows[held_out:], rows[:held_out]


def usual_precision():
    is_gpu = shardwise.device().type == "cuda"
    return "bf16" if is_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"


def loss(model, batch):
    return model(input_ids=batch, labels=batch).loss


def say(text):
    if shardwise.is_main():
        print(text, flush=True)


def main():
    options = parse_options()
    text = read_text(options.text)
    with shardwise.main_first():
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model = AutoModelForCausalLM.from_pretrained(options.model).train()
    train_rows, held_out = split_rows(tokenizer(text, verbose=False).input_ids, options)
    loader = shardwise.Loader(train_rows, options.batch_size, shuffle=True, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = get_linear_schedule_with_warmup(optimizer, options.steps // 10, options.steps)

    precision = options.precision or usual_precision()
    trainer = shardwise.Trainer(
        model, optimizer, loss, example=loader, scheduler=scheduler, clip_norm=1.0, precision=precision
    )

    before = trainer.evaluate(held_out.split(options.batch_size))["loss"]
    start = time.perf_counter()
    epochs = chain.from_iterable(map(trainer.batches, repeat(loader)))
    for number, batch in enumerate(islice(epochs, options.steps), 1):
        result = trainer.step(batch)
        seconds = (time.perf_counter() - start) / number
        left = f"{seconds:.1f} s a step, {seconds * (options.steps - number):.0f} s left"
        say(f"step {number:3}/{options.steps}  loss {result.loss:.3f}  {left}")
    after = trainer.evaluate(held_out.split(options.batch_size))["loss"]
    say(f"\nLoss on held-out text: {before:.3f} before, {after:.3f} after.")

    trainer.export(options.out)
    if shardwise.is_main():
        tokenizer.save_pretrained(options.out)
    say(f'Load the result with AutoModelForCausalLM.from_pretrained("{options.out}").')


if __name__ == "__main__":
    main()
