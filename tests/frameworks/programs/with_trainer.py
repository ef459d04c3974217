"""Hugging Face's Trainer with LoRA. It accumulates, evaluates, saves, and resumes in mid-epoch."""

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

BATCH, ACCUMULATED, STEPS_PER_EPOCH, STEPS, SAVED = 4, 2, 3, 6, 2
VOCABULARY, LENGTH = 32, 8
LOGGED = "loss", "grad_norm", "eval_loss", "eval_likelihood"


def train(backend, ranks, folder, padded):
    if backend == "dpl":
        torch.distributed.init_process_group("dpl")
    trainer = make_trainer(ranks, folder, padded, seed=1)
    steps = trainer.train().global_step
    if backend:  # so the ranks' resumed run is compared with one process that never stopped
        trainer = make_trainer(ranks, folder, padded, seed=2)
        steps += trainer.train(str(folder / f"checkpoint-{SAVED}")).global_step - SAVED
    logs = [{key: log[key] for key in LOGGED if key in log} for log in trainer.state.log_history]
    return {"weights": get_peft_model_state_dict(trainer.model), "metrics": logs, "steps": steps}


def make_trainer(ranks, folder, padded, seed):
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH // ranks,
        per_device_eval_batch_size=BATCH // ranks,
        gradient_accumulation_steps=ACCUMULATED,
        max_steps=STEPS,
        learning_rate=0.01,
        adam_epsilon=1e-6,  # or Adam magnifies the rounding of gradients near zero
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=3,
        save_steps=SAVED,
        disable_tqdm=True,
    )
    return Trainer(
        adapted_model(seed),
        arguments,
        train_dataset=texts(BATCH * ACCUMULATED * STEPS_PER_EPOCH - padded),
        eval_dataset=texts(3 * BATCH - padded),
        compute_metrics=likelihood,
    )


def adapted_model(seed):
    """The seed is that of the adapters alone, which a checkpoint replaces."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    base = LlamaForCausalLM(config)
    torch.manual_seed(seed)
    adapters = LoraConfig(task_type="CAUSAL_LM", r=32, target_modules="all-linear")
    return get_peft_model(base, adapters)


def texts(count):
    """With unequal numbers of labels, so that a mean of the ranks' means would be wrong."""
    generator = torch.Generator().manual_seed(count)
    tokens = torch.randint(VOCABULARY, [count, LENGTH], generator=generator)
    lengths = torch.randint(2, LENGTH + 1, [count, 1], generator=generator)
    labels = tokens.masked_fill(torch.arange(LENGTH) >= lengths, -100)
    return [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]


def likelihood(prediction):
    logits, labels = torch.tensor(prediction.predictions), torch.tensor(prediction.label_ids)
    return {"likelihood": -torch.nn.functional.cross_entropy(logits.mT, labels).item()}
