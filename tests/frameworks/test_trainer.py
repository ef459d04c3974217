"""dpl's Trainer on several ranks gives what the stock class gives in one process.

Each epoch ends with a batch of one sample, and one text has no label at all.
"""

import os
import shutil
from itertools import chain
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils import data

import dpl
from frameworks.sides import (
    CPUS,
    GPUS,
    Stream,
    assert_same,
    needs,
    noise,
    on_gpu,
    one_process,
    weights_of,
    with_frameworks,
)
from support.told import refused

ADAM = {"optim": "adamw_torch", "learning_rate": 0.01}


def modules():
    needs("transformers", "accelerate", "peft")
    import transformers

    from dpl.frameworks.transformers import Trainer
    from frameworks.programs import texts

    return texts, transformers.Trainer, Trainer


def both(folder, model="language_model", mixin=object, settings=None, options=None, **given):
    """Yields the stock class in one process, and then dpl's."""
    texts, stock, ours = modules()
    settings = settings or {}
    for kind, ranks in (stock, None), (ours, dpl.size()):
        kind = kind if mixin is object else type("Mine", (mixin, kind), {})
        own = given | (options or {}) if ranks else given
        place = folder / ("job" if ranks else f"alone-{dpl.rank()}")

        def make(kind=kind, ranks=ranks, own=own, place=place):
            args = texts.arguments(place, ranks, **settings)
            return texts.trainer(kind, getattr(texts, model)(), args, **own)

        if ranks:
            yield make()
        else:
            with one_process():
                dpl.local((trainer := make()).model)
                yield trainer


def assert_trains_alike(trainers, tolerance=None):
    texts, results = modules()[0], []
    for trainer in trainers:
        before = weights_of(trainer.model)
        trainer.train()
        results.append({"weights": weights_of(trainer.model), "logs": texts.logs_of(trainer)})
    assert max((before[k] - v).abs().max() for k, v in results[0]["weights"].items()) > 5e-3
    assert_same(results[1], results[0], tolerance)
    assert next(trainer.model.parameters()).device == dpl.device()
    return trainer


@with_frameworks(*GPUS)
@pytest.mark.parametrize(
    "case",
    [
        {},
        {"model": "with_lora", "settings": ADAM, "options": {"shard": True}},
        {"options": {"lengths": False}, "settings": {"accumulated": 1}},
    ],
    ids=["plain", "lora-sharded", "uncut"],
)
def test_trains_as_one_process(case, tmp_path):
    assert_trains_alike(both(tmp_path, **case))


@with_frameworks(*CPUS)
@pytest.mark.parametrize(
    "settings",
    [
        {"label_smoothing_factor": 0.1},
        {"accumulated": 6},  # one sample at a time
        {"average_tokens_across_devices": False, "max_grad_norm": 0},
        {"dataloader_drop_last": True, "data_seed": 5, "dataloader_num_workers": 1},
        {"gradient_checkpointing": True, "max_steps": 4, "warmup_steps": 2},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_arguments_keep_their_meaning(settings, tmp_path):
    assert_trains_alike(both(tmp_path, settings=settings))


@with_frameworks(*GPUS)
def test_mixed_precision(tmp_path):
    """float16 brings a GradScaler, and needs a GPU. The one process on the CPU has float32 then."""
    texts, _, ours = modules()
    if not on_gpu():
        trainer = assert_trains_alike(
            both(tmp_path, settings={"bf16": True, "use_cpu": True}), tolerance=5e-3
        )
        assert trainer.accelerator.mixed_precision == "bf16"
        return
    trainers = both(tmp_path)
    (alone := next(trainers)).train()
    trainers.close()
    args = texts.arguments(tmp_path, dpl.size(), fp16=True)
    (trainer := texts.trainer(ours, texts.language_model(), args)).train()
    assert trainer.accelerator.scaler.get_scale() > 1
    assert_same(weights_of(trainer.model), weights_of_one(alone), tolerance=5e-3)


def weights_of_one(trainer):
    return {name: each.cpu() for name, each in trainer.model.state_dict().items()}


class ClassWeights:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        return cross_entropy(model(**inputs).logits, labels, torch.tensor([1.0, 2, 7]))


class MeanOverSamples:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(input_ids=inputs["input_ids"]).logits[:, 0].logsumexp(1).mean()


class Opaque(torch.autograd.Function):
    """Hides what the loss is a mean over, as torch.compile and fused kernels do."""

    @staticmethod
    def forward(ctx, loss):
        return loss.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class FusedLoss:
    def compute_loss(self, *args, **kwargs):
        return Opaque.apply(super().compute_loss(*args, **kwargs))


class OwnStep:
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model(**inputs).loss / self.args.gradient_accumulation_steps
        self.accelerator.backward(loss)
        return loss


class OwnLoader:
    def get_train_dataloader(self):
        size = self.args.per_device_train_batch_size
        order = range(len(self.train_dataset))[::-1]
        return data.DataLoader(
            self.train_dataset, size, sampler=order, collate_fn=self.data_collator
        )


@with_frameworks(*CPUS)
@pytest.mark.parametrize(
    "name", ["ClassWeights", "MeanOverSamples", "FusedLoss", "OwnStep", "OwnLoader"]
)
def test_a_subclass_of_the_scripts(name, tmp_path):
    given = {}
    if name == "ClassWeights":
        given = {"model": "classifier", "train_dataset": modules()[0].texts(25, classes=True)}
    assert_trains_alike(both(tmp_path, mixin=globals()[name], **given))


@with_frameworks(*CPUS)
def test_batch_norm_matches_or_is_refused(tmp_path):
    images = [{"pixel_values": x, "labels": n % 3} for n, x in enumerate(noise(25, 3, 16, 16))]
    given = {"model": "convolutional", "train_dataset": images, "data_collator": None}
    settings = {"accumulated": 1, "learning_rate": 0.05}
    assert_trains_alike(both(tmp_path, settings=settings, **given), tolerance=1e-4)
    *_, accumulating = both(tmp_path, **given)
    with refused('batch_norm="local"'):
        accumulating.train()


@with_frameworks(*CPUS)
def test_streams(tmp_path):
    texts = modules()[0]
    given = {"train_dataset": Stream(texts.texts(29)), "eval_dataset": Stream(texts.texts(12))}
    settings = {"max_steps": 4, "accelerator_config": {"dispatch_batches": False}}
    settings |= {"eval_strategy": "steps", "eval_steps": 2}
    job = assert_trains_alike(
        both(tmp_path, settings=settings, compute_metrics=texts.hits, **given)
    )
    assert len(job.predict(Stream(texts.texts(13))).predictions) == 13


@with_frameworks(*CPUS)
def test_batches_are_cut_by_length_within_the_memory_of_a_per_device_batch(tmp_path):
    texts, _, ours = modules()

    def shapes_with(**given):
        shapes, model = [], texts.language_model()
        model.transformer.wte.register_forward_pre_hook(lambda _, x: shapes.append(x[0].shape))
        args = texts.arguments(tmp_path, 1, include_num_input_tokens_seen="non_padding")
        trainer = texts.trainer(ours, model, args, train_dataset=texts.texts(72), **given)
        trainer.train()
        real = sum(len(each["input_ids"]) for each in trainer.train_dataset)
        assert trainer.state.num_input_tokens_seen == 2 * real
        assert trainer.state.total_flos > 0
        return list(chain(*dpl.allgather_object(shapes)))

    def to_longest(samples):
        return {k: v[1:] for k, v in texts.pad([texts.texts(2)[1], *samples]).items()}

    cut, uncut = shapes_with(), shapes_with(lengths=False)
    assert sum(s.numel() for s in cut) < 0.7 * sum(s.numel() for s in uncut)
    assert max(s.numel() for s in cut) <= 6 * texts.LONGEST
    assert max(s[0] for s in cut) > 6 == max(s[0] for s in uncut)
    assert max(s[0] for s in shapes_with(data_collator=to_longest)) == 6


@with_frameworks(*CPUS)
def test_a_rank_that_runs_out_of_memory_cuts_finer(tmp_path):
    failures = []

    class Tight:
        def compute_loss(self, model, inputs, **kwargs):
            if self.args.process_index == 1 and len(inputs["labels"]) > 2:
                failures.append(1)
                raise torch.OutOfMemoryError("out of memory")
            return super().compute_loss(model, inputs, **kwargs)

    os.environ["DPL_STRICT"] = ""  # the rank says which limit it has found
    assert_trains_alike(both(tmp_path, mixin=Tight))
    assert bool(failures) == (dpl.rank() == 1)


@with_frameworks(*GPUS)
@pytest.mark.parametrize("count", [2, 7, 10])
def test_evaluation_counts_every_sample_once(count, tmp_path):
    texts, results = modules()[0], []
    for trainer in both(tmp_path, compute_metrics=texts.hits):
        metrics, predicted = (
            trainer.evaluate(texts.texts(count)),
            trainer.predict(texts.texts(count)),
        )
        assert len(predicted.predictions) == count
        results.append([metrics["eval_loss"], metrics["eval_hits"], *predicted[:2]])
    assert_same(results[1], results[0])


@with_frameworks(*CPUS)
def test_metrics_batch_by_batch(tmp_path):
    texts, labels = modules()[0], []

    def collect(prediction, compute_result):
        labels.extend(prediction.label_ids.tolist())
        return {"labels": labels.copy()} if compute_result else None

    samples = texts.texts(7, classes=True)
    settings = {"batch_eval_metrics": True}
    for trainer in both(tmp_path, "classifier", settings=settings, compute_metrics=collect):
        labels.clear()
        assert trainer.evaluate(samples)["eval_labels"] == [each["labels"] for each in samples]


SAVING = ADAM | {"save_strategy": "steps", "save_steps": 1}


@with_frameworks(*GPUS)
def test_checkpoints_pass_between_the_stock_class_and_a_sharded_job(tmp_path):
    texts, stock, ours = modules()
    job = assert_trains_alike(both(tmp_path, settings=SAVING, options={"shard": True}))
    expected = weights_of(job.model)
    assert sorted(os.listdir(tmp_path / "job")) == [f"checkpoint-{n}" for n in range(1, 7)]
    with one_process():
        args = texts.arguments(tmp_path / "none", None, **ADAM)
        alone = texts.trainer(stock, dpl.local(texts.language_model(seed=1)), args)
        alone.train(str(tmp_path / "job/checkpoint-2"))
        assert_same(weights_of(alone.model), expected)
    args = texts.arguments(tmp_path / "none", dpl.size(), **ADAM)
    job = texts.trainer(ours, texts.language_model(seed=1), args, shard=True)
    job.train(str(tmp_path / "alone-0/checkpoint-4"))
    assert_same(weights_of(job.model), expected)


@with_frameworks(*CPUS)
def test_a_resumed_job_has_the_same_bits_with_dropout(tmp_path):
    texts, _, ours = modules()

    def weights(checkpoint, **settings):
        args = texts.arguments(tmp_path, dpl.size(), **settings)
        trainer = texts.trainer(ours, texts.language_model(dropout=0.2), args)
        trainer.train(checkpoint)
        return weights_of(trainer.model)

    expected = weights(None, **SAVING)
    for step in 2, 3:  # in an epoch, and at its end
        found = weights(str(tmp_path / f"checkpoint-{step}"), **ADAM)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    if dpl.rank() == 0:  # as if the job had been killed while it wrote its newest checkpoint
        shutil.rmtree(tmp_path / "checkpoint-6")
        Path(tmp_path, "checkpoint-5/trainer_state.json").unlink()
    torch.testing.assert_close(weights(True, **ADAM), expected, rtol=0, atol=0)


@with_frameworks(*CPUS)
def test_early_stopping_and_the_best_model(tmp_path):
    texts, steps = modules()[0], []
    from transformers import EarlyStoppingCallback

    settings = SAVING | {"eval_strategy": "steps", "load_best_model_at_end": True}
    settings |= {
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0},
    }
    settings |= {"num_train_epochs": 9, "metric_for_best_model": "loss", "learning_rate": 0.02}

    def trainers():
        given = {"eval_dataset": texts.texts(7), "options": {"shard": True}}
        for trainer in both(tmp_path, settings=settings, **given):
            trainer.add_callback(EarlyStoppingCallback(early_stopping_patience=2))
            yield trainer
            steps.append(trainer.state.global_step)

    assert_trains_alike(trainers())
    assert steps[0] == steps[1] < 27


@with_frameworks(*CPUS)
def test_callbacks_see_the_steps_that_the_arguments_name(tmp_path):
    texts, _, ours = modules()
    from transformers import TrainerCallback

    events = []

    class Recorder(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            events.append(args.gradient_accumulation_steps)

        def on_substep_end(self, *_, **__):
            events.append("substep")

        def on_step_end(self, args, state, control, **_):
            events.append(state.epoch)

    args = texts.arguments(tmp_path, dpl.size(), num_train_epochs=1)
    texts.trainer(ours, texts.language_model(), args, callbacks=[Recorder()]).train()
    assert events == [2, "substep", 0.4, 2, "substep", 0.8, 2, 1.0]


@with_frameworks(*CPUS)
def test_drift_is_found_before_it_is_saved(tmp_path):
    texts, _, ours = modules()
    from transformers import TrainerCallback

    class Edit(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.lm_head.weight.data[0] += dpl.rank()

    args = texts.arguments(tmp_path, dpl.size(), **SAVING)
    with refused("wte"):
        texts.trainer(ours, texts.language_model(), args, callbacks=[Edit()]).train()
    assert not list(tmp_path.glob("*/trainer_state.json"))


@with_frameworks(*CPUS)
@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_trl(method, tmp_path):
    needs("trl", "datasets")
    texts = modules()[0]
    import datasets
    import trl

    from dpl.frameworks.transformers import TrainerMixin

    def words(tokens):
        return "".join(f" w{token}." for token in tokens)

    def dataset(count):
        rows = [each["input_ids"][:40] for each in texts.texts(count)]
        pairs = [
            {"prompt": words(r[:2]), "chosen": words(r[2:]), "rejected": words(r[::-2])}
            for r in rows
        ]
        return datasets.Dataset.from_list(texts.texts(count) if method == "SFT" else pairs)

    def run(kind, ranks):
        settings = {"eval_strategy": "epoch", "gradient_checkpointing": False, "max_length": None}
        args = texts.arguments(tmp_path, ranks, getattr(trl, f"{method}Config"), **settings)
        given = {"train_dataset": dataset(25), "eval_dataset": dataset(7), "data_collator": None}
        given |= {"ref_model": texts.language_model(seed=1)} if method == "DPO" else {}
        model = texts.language_model() if ranks else dpl.local(texts.language_model())
        trainer = texts.trainer(kind, model, args, processing_class=texts.tokenizer(), **given)
        trainer.train()
        own = ["entropy", "mean_token_accuracy"] if method == "SFT" else ["rewards/margins"]
        names = [*texts.LOGGED, "num_tokens", *own, *(f"eval_{name}" for name in own)]
        logs = texts.logs_of(trainer, names)
        assert {name for log in logs for name in log} == set(names) - {"eval_hits"}
        return weights_of(model), logs

    stock = getattr(trl, f"{method}Trainer")
    with one_process():
        expected = run(stock, None)
    assert_same(run(type("Mine", (TrainerMixin, stock), {}), dpl.size()), expected)


@with_frameworks(*CPUS)
def test_what_is_not_supported_is_refused_by_name(tmp_path):
    texts, stock, ours = modules()
    from dpl.frameworks.transformers import TrainerMixin

    def make(kind=ours, changes=(), **given):
        args = texts.arguments(tmp_path, dpl.size())
        vars(args).update(changes)  # TrainingArguments would ask for DeepSpeed itself
        return texts.trainer(kind, texts.language_model(), args, **given)

    for name, changes in {
        "FSDP": {"fsdp": True},
        "DeepSpeed": {"deepspeed": "config.json"},
        "parallelism_config": {"parallelism_config": object()},
        "auto_find_batch_size": {"auto_find_batch_size": True},
        "enable_jit_checkpoint": {"enable_jit_checkpoint": True},
        "batch_rebalance": {"train_sampling_strategy": "batch_rebalance"},
        "galore_adamw_layerwise": {"optim": "galore_adamw_layerwise"},
    }.items():
        with refused(name):
            make(changes=changes)

    class Gathers(ours):
        def compute_loss(self, *args, **kwargs):
            return self.accelerator.gather(super().compute_loss(*args, **kwargs))

    class Divides(ours):
        def get_train_dataloader(self):
            sampler = data.DistributedSampler(self.train_dataset)
            return data.DataLoader(self.train_dataset, sampler=sampler)

    with pytest.raises(TypeError, match="must come first"):
        type("Mine", (stock, TrainerMixin), {})
    with pytest.raises(ValueError, match="one number for each of the 25"):
        make(lengths=[1, 2]).train()
    with pytest.raises(ValueError, match="no whole checkpoint"):
        make().train(resume_from_checkpoint=True)
    with refused("DistributedSampler"):
        make(Divides).train()
    with refused(r"accelerator.gather\(\) cannot run inside compute_loss"):
        make(Gathers).train()
    args = texts.arguments(tmp_path, dpl.size())
    with mock.patch.dict(os.environ, ACCELERATE_USE_FSDP="true"), refused("FSDP"):
        texts.trainer(ours, texts.language_model(), args)
    needs("trl")
    import trl

    with refused("TRL's GRPOTrainer"):
        make(type("Mine", (TrainerMixin, trl.GRPOTrainer), {}))
