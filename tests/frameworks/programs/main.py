"""Trains with one framework after another, as they take seconds to import, and saves the weights.

    main.py FOLDER RANKS CASE...

With 0 ranks it runs the stock classes, without dpl. The number of ranks is given, not asked of the
framework, so a rank that trains alone goes wrong.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

os.environ["HF_HUB_OFFLINE"] = "1"


def trainer(folder, ranks):
    import texts
    import transformers

    args = texts.arguments(folder, ranks or None)  # before the Trainer, as in any script
    if ranks:
        from dpl.frameworks.transformers import Trainer
    made = texts.trainer(Trainer if ranks else transformers.Trainer, texts.language_model(), args)
    made.train()
    return made.model


def backend(folder, ranks):
    """The stock class after the one line. Its batches are full, since it would fill them up."""
    import texts
    import transformers

    if ranks and not dist.is_initialized():
        dist.init_process_group("dpl")
    args = texts.arguments(folder, ranks or None)
    given = {"train_dataset": texts.texts(2 * texts.WHOLE)}
    made = texts.trainer(transformers.Trainer, texts.language_model(), args, **given)
    made.train()
    return made.model


def lightning(folder, ranks, **settings):
    import tasks

    if ranks:
        from dpl.frameworks.lightning import DplStrategy
    made = tasks.trainer(folder, DplStrategy() if ranks else None, **settings)
    made.fit(task := tasks.Task(), *tasks.loaders(ranks or 1))
    return task


def lightning_starts_them(folder, ranks):
    return lightning(folder, ranks, devices=ranks)


def lightning_preempted(folder, ranks):
    """The first run waits for SIGTERM in its eighth step, which is in the middle of an epoch."""
    import tasks
    from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

    from dpl.frameworks.lightning import DplStrategy

    def wait(trainer, *_):
        if saved is None and trainer.global_step == 7:
            print("waits for SIGTERM", flush=True)
            while not trainer.received_sigterm:
                time.sleep(0.02)

    saved = next(folder.glob("*step=8*"), None)
    saving = ModelCheckpoint(folder, save_on_exception=True)
    callbacks = [saving, LambdaCallback(on_train_batch_start=wait)]
    strategy = DplStrategy(shard=True)
    made = tasks.trainer(folder, strategy, callbacks=callbacks, enable_checkpointing=True)
    made.fit(task := tasks.Task(), *tasks.loaders(ranks), ckpt_path=saved)
    return task


def interrupted(folder, ranks):
    """In Lightning, rank 1 is killed as an epoch begins, and the job is pre-empted in mid-epoch."""
    import tasks
    from lightning.pytorch.callbacks import LambdaCallback

    from dpl.frameworks.lightning import DplStrategy, SaveOnFailure

    began = []

    def trouble(trainer, *_):
        if not began:
            began.append(trainer.global_step)
            print(f"begins at step {trainer.global_step}", flush=True)
        if (began[0], trainer.global_step) == (0, 3):
            dist.barrier()  # so the other rank has ended its step
            if dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
        if (began[0], trainer.global_step) == (3, 4) and not trainer.received_sigterm:
            print("waits for SIGTERM", flush=True)
            while not trainer.received_sigterm:
                time.sleep(0.02)

    task, settings = tasks.Counting(), {"accumulate_grad_batches": 2}
    if ranks:
        callbacks = [SaveOnFailure(folder), LambdaCallback(on_train_batch_start=trouble)]
        settings |= {"callbacks": callbacks, "enable_checkpointing": True}
    made = tasks.trainer(folder, DplStrategy() if ranks else None, **settings)
    made.fit(task, *tasks.loaders(ranks or 1), ckpt_path="last" if ranks else None)
    assert task.batches == 15
    return task


def troubled(folder, ranks):
    """Rank 1 is killed in the third step, and the job is pre-empted after the fourth."""
    import texts
    import transformers

    from dpl.frameworks.transformers import Trainer

    class Trouble(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            self.first = state.global_step
            print(f"begins at step {state.global_step}", flush=True)

        def on_step_begin(self, args, state, control, **_):
            if (self.first, state.global_step) == (0, 2):
                dist.barrier()  # so the other rank has ended its second step
                if dist.get_rank() == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
            if (self.first, state.global_step) == (2, 4):
                print("waits for SIGTERM", flush=True)
                signal.pause()

    settings = {"optim": "adamw_torch", "learning_rate": 0.01, "save_strategy": "steps"}
    args = texts.arguments(folder, ranks or None, **settings)
    if not ranks:
        made = texts.trainer(transformers.Trainer, texts.language_model(), args)
        made.train()
    else:
        made = texts.trainer(Trainer, texts.language_model(), args, callbacks=[Trouble()])
        made.train(made.last_checkpoint())
    assert made.state.log_history[0]["step"] == 1  # the log has been kept
    return made.model


def run(folder, ranks, cases):
    for case in cases:
        model = globals()[case](folder / case, ranks)
        rank, sent = (dist.get_rank() if dist.is_initialized() else 0), None
        if ranks:
            sent = sys.modules["dpl"].stats()["bytes_sent"]  # starting it is left to the one line
            assert not dist.is_initialized() or dist.get_backend() == "dpl"
        torch.save({"weights": model.state_dict(), "sent": sent}, folder / f"{case}.{rank}.pt")


def spawned(rank, folder, ranks, cases):
    from dpl import DplError
    from dpl.frameworks.job import join

    for alone in join, lambda: dist.init_process_group("dpl"):
        try:
            alone()
            sys.exit("a process that knows of no other has not been refused")
        except DplError as error:
            assert "would train alone" in str(error)
    dist.init_process_group("dpl", f"file://{folder}/store", rank=rank, world_size=ranks)
    run(folder, ranks, cases)


if __name__ == "__main__":
    folder, ranks, cases = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
    if cases[0] == "spawn":
        import texts  # noqa: F401 (the children of a fork need not import it again)

        torch.multiprocessing.start_processes(
            spawned, (folder, ranks, cases[1:]), ranks, start_method="fork"
        )
    elif cases[0] == "on_gloo":  # as on GPUs, where TrainingArguments always makes a group
        os.environ["ACCELERATE_USE_CPU"] = "true"
        run(folder, ranks, cases[1:])
    else:
        run(folder, ranks, cases)
