"""Fine-tunes GPT-2 on the lines of a text file, with Hugging Face's Trainer.

    dpl-run -np 2 examples/trainer_gpt2.py my_text.txt

Trainer comes from dpl, and all else is an ordinary script of transformers. If the job fails or is
stopped, the same command goes on from its last step.
"""

import argparse
import sys
from pathlib import Path

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    TrainingArguments,
)

from dpl.frameworks.transformers import Trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a text file in UTF-8")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--output", default="tuned", help="a folder for checkpoints and the model")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=4, help="lines on each rank")
    parser.add_argument("--lr", type=float, default=5e-5)
    options = parser.parse_args()

    try:
        lines = [line for line in options.text.read_text("utf-8-sig").splitlines() if line.strip()]
    except (OSError, UnicodeError) as error:
        sys.exit(f"cannot read {options.text} as UTF-8 text: {error}")
    if len(lines) < 2:
        sys.exit(f"{options.text} needs two lines or more, since some are held out")

    model = AutoModelForCausalLM.from_pretrained(options.model)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.eos_token
    longest = model.config.max_position_embeddings - 1
    encoded = tokenizer(lines, truncation=True, max_length=longest)["input_ids"]
    ended = ([*tokens, tokenizer.eos_token_id] for tokens in encoded)
    samples = [{"input_ids": tokens, "labels": tokens} for tokens in ended]

    arguments = TrainingArguments(
        options.output,
        num_train_epochs=options.epochs,
        per_device_train_batch_size=options.batch_size,
        learning_rate=options.lr,
        eval_strategy="epoch",
        logging_steps=5,
        save_total_limit=1,
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=[sample for number, sample in enumerate(samples) if number % 10],
        eval_dataset=samples[::10],
        data_collator=DataCollatorForSeq2Seq(tokenizer),  # pads the labels too
        processing_class=tokenizer,
        shard=True,
    )
    trainer.train(trainer.last_checkpoint())
    trainer.save_model()


if __name__ == "__main__":
    main()
