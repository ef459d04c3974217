"""The stock classes on `init_process_group("dpl")`, and what they make of dpl's own objects."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils import data

import dpl
from frameworks.sides import (
    CPUS,
    GPUS,
    assert_same,
    needs,
    noise,
    one_process,
    weights_of,
    with_frameworks,
)
from support.told import refused

BATCH = 12


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 3))
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def samples(count):
    return data.TensorDataset(x := noise(count, 32), x[:, :3].argmax(1))


def with_accelerate(folder, ranks):
    """Accumulates, clips, evaluates, and resumes from Accelerate's own checkpoint."""
    from accelerate import Accelerator, DataLoaderConfiguration

    for epoch in range(2):
        seeded = DataLoaderConfiguration(use_seedable_sampler=True)
        accelerator = Accelerator(
            cpu=ranks == 1, gradient_accumulation_steps=2, dataloader_config=seeded
        )
        model, optimizer = network()
        loaders = [data.DataLoader(samples(n), BATCH // ranks, n == 48) for n in (48, 21)]
        model = dpl.local(model) if ranks == 1 else model
        replica, optimizer, loader, held_out = accelerator.prepare(model, optimizer, *loaders)
        if epoch:
            accelerator.load_state(folder)
        loader.set_epoch(epoch)
        for x, y in loader:
            with accelerator.accumulate(replica):
                accelerator.backward(cross_entropy(replica(x), y))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
        accelerator.save_state(folder)
        accelerator.wait_for_everyone()
    with torch.inference_mode():
        losses = (cross_entropy(replica(x), y, reduction="none") for x, y in held_out)
        gathered = torch.cat([accelerator.gather_for_metrics(each) for each in losses])
    return weights_of(model), gathered


def with_trainer(folder, ranks):
    from transformers import Trainer

    from frameworks.programs import texts

    model = dpl.local(texts.with_lora()) if ranks == 1 else texts.with_lora()
    args = texts.arguments(folder, ranks if ranks > 1 else None)
    trainer = texts.trainer(Trainer, model, args, train_dataset=texts.texts(2 * texts.WHOLE))
    trainer.train()
    return weights_of(model), texts.logs_of(trainer)


def with_lightning(folder, ranks):
    from lightning.pytorch.strategies import DDPStrategy

    from frameworks.programs import tasks

    if ranks > 1 and 0 < torch.cuda.device_count() < ranks:
        pytest.skip("Lightning's own strategies let no ranks share a GPU")
    dataset, task = tasks.samples(24), tasks.Task()
    dataset.tensors[1].clamp_(min=0)  # or DDP's mean of the ranks' means would differ
    # Lightning gives several ranks such a sampler, and one process needs the same order.
    sampler = data.DistributedSampler(dataset, 1, 0) if ranks == 1 else None
    strategy = DDPStrategy(process_group_backend="dpl") if ranks > 1 else None
    trainer = tasks.trainer(folder, strategy, devices=ranks, max_epochs=1)
    loader = data.DataLoader(dataset, BATCH // ranks, sampler=sampler)
    trainer.fit(dpl.local(task) if ranks == 1 else task, loader)
    return weights_of(task)


@with_frameworks(*GPUS)
@pytest.mark.parametrize("framework", ["accelerate", "trainer", "lightning"])
def test_the_stock_classes_train_on_the_backend(framework, tmp_path):
    needs("accelerate", "transformers", "peft", "lightning")
    run = globals()[f"with_{framework}"]
    with one_process():
        expected = run(tmp_path / f"alone-{dpl.rank()}", 1)
    before = dpl.stats()["bytes_sent"]
    found = run(tmp_path / "job", dpl.size())
    assert dpl.stats()["bytes_sent"] - before > 1000
    assert_same(found, expected)


def train(replica, optimizer, loader, backward=torch.Tensor.backward):
    for x, y in loader:
        optimizer.zero_grad()
        backward(cross_entropy(replica(x), y))
        optimizer.step()


def plain_weights():
    model, optimizer = network()
    with one_process():
        train(dpl.local(model), optimizer, data.DataLoader(samples(29), BATCH))
        return weights_of(model)


@with_frameworks(*CPUS)
def test_accelerate_refuses_dpls_loader_and_keeps_its_optimizer():
    from accelerate import Accelerator

    expected, accelerator, (model, optimizer) = plain_weights(), Accelerator(), network()
    loader = dpl.DataLoader(samples(29), BATCH)
    with refused(r"accelerator.prepare\(\) would"):
        accelerator.prepare(loader)
    optimizer = accelerator.prepare(dpl.DistributedOptimizer(optimizer, model))
    train(model, optimizer, loader, accelerator.backward)
    assert_same(weights_of(model), expected)


@with_frameworks(*CPUS)
def test_fabric_keeps_the_meaning_of_dpls_objects_or_is_refused():
    from lightning import Fabric

    expected, (model, optimizer) = plain_weights(), network()
    fabric = Fabric(accelerator="cpu", devices=dpl.size(), strategy="ddp")
    fabric.launch()
    loader = dpl.DataLoader(samples(29), BATCH)
    with pytest.raises(ValueError, match="DistributedSampler"):
        fabric.setup_dataloaders(loader)
    loader = fabric.setup_dataloaders(loader, use_distributed_sampler=False)
    train(*fabric.setup(model, dpl.DistributedOptimizer(optimizer, model)), loader, fabric.backward)
    assert_same(weights_of(model), expected)
