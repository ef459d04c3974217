"""Tiny models of transformers, texts of uneven length, and Trainers for them."""

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

VOCABULARY, LONGEST = 32, 96
WHOLE = 12  # samples in a step, which 1, 2 and 3 ranks can accumulate in two parts
LOGGED = "loss", "grad_norm", "learning_rate", "eval_loss", "eval_hits"
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def language_model(seed=0, dropout=0.0):
    torch.manual_seed(seed)
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"vocab_size": VOCABULARY, "n_positions": LONGEST, "n_embd": 16, "n_layer": 1}
    tokens = {"bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
    config = transformers.GPT2Config(n_head=2, **sizes, **tokens, **dropouts)
    config._attn_implementation = "eager"
    return transformers.GPT2LMHeadModel(config)


def with_lora(seed=0):
    """The seed is that of the adapters alone, which a checkpoint replaces."""
    from peft import LoraConfig, get_peft_model

    base = language_model()
    torch.manual_seed(seed)
    adapters = {"r": 4, "fan_in_fan_out": True, "init_lora_weights": False}
    return get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **adapters))


def classifier():
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 16}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_labels": 3}
    config = transformers.BertConfig(
        hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes, **counts
    )
    config._attn_implementation = "eager"
    return transformers.BertForSequenceClassification(config)


def convolutional():
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3)
    return transformers.ResNetForImageClassification(config)


def texts(count, classes=False):
    """Most are short. The longest of all has no label, as when a prompt fills the context."""
    generator = torch.Generator().manual_seed(count)
    lengths = (3 + 50 * torch.rand(count, generator=generator) ** 3).int().tolist()
    lengths[1] = LONGEST
    samples = []
    for length in lengths:
        tokens = torch.randint(2, VOCABULARY, [length], generator=generator).tolist()
        labels = [-100] * length if length == LONGEST else tokens
        samples.append({"input_ids": tokens, "labels": tokens[0] % 3 if classes else labels})
    return samples


def pad(samples):
    def padded(name, value):
        return pad_sequence([torch.tensor(each[name]) for each in samples], True, value)

    tokens, labels = padded("input_ids", 0), [each["labels"] for each in samples]
    labels = padded("labels", -100) if isinstance(labels[0], list) else torch.tensor(labels)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}


def hits(prediction):
    return {"hits": int((prediction.predictions.argmax(-1) == prediction.label_ids).sum())}


def arguments(folder, ranks, kind=transformers.TrainingArguments, accumulated=2, **changes):
    """With `ranks=None` they are those of one process, which takes the whole batch at once."""
    settings = {
        "per_device_train_batch_size": WHOLE // (ranks * accumulated) if ranks else WHOLE,
        "gradient_accumulation_steps": accumulated if ranks else 1,
        "per_device_eval_batch_size": 3,
        "num_train_epochs": 2,
        "optim": "sgd",  # Adam would hide gradients of the wrong scale
        "learning_rate": 0.3,
        "adam_epsilon": 1e-4,  # or Adam magnifies the rounding of gradients near zero
        "max_grad_norm": 0.9,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "bf16": False,
        "use_cpu": ranks is None,
    }
    return kind(str(folder), **settings | changes)


def trainer(kind, model, args, **given):
    given = {"train_dataset": texts(2 * WHOLE + 1), "data_collator": pad} | given
    made = kind(model=model, args=args, **{k: v for k, v in given.items() if v is not None})
    made.remove_callback(transformers.PrinterCallback)
    return made


def logs_of(trainer, names=LOGGED):
    logs = (
        {name: float(log[name]) for name in names if name in log}
        for log in trainer.state.log_history
    )
    return [log for log in logs if log]


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = {f"w{number}.": number for number in range(VOCABULARY)}
    inner = Tokenizer(models.WordLevel(words, unk_token="w0."))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="w0.", eos_token="w1."
    )
