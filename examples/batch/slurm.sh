#!/bin/bash
# usage: sbatch slurm.sh train.py [arguments]
#
# Two minutes before the time limit, dpl.should_stop() turns true. The script saves and returns,
# and the job goes back into the queue, to resume from its checkpoint. If a rank fails, the others
# save the last step, and dpl-run starts all again from there. The script's part is this:
#
#     run = dpl.Checkpointer("runs/a", keep=3, model=model, optimizer=opt, loader=loader)
#     step = run.load().get("step", 0)
#     for x, y in loader:
#         train_step(x, y)
#         step += 1
#         run.save_on_failure(step=step)
#         stop = dpl.should_stop()
#         if stop or step % 1000 == 0:
#             run.save(step=step)
#         if stop:
#             break  # the job ends once that checkpoint is whole
#SBATCH --job-name=dpl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
# With GPUs, add --gpus-per-node=4 and --cpus-per-task=N to the lines above or to sbatch.
# Not --gpus-per-task: it hides the other GPUs from a task, which can break NCCL.

# In the background, since a shell runs no trap while it waits for a command in the foreground.
dpl-run --grace-period 100 --save-timeout 100 --max-restarts 2 "$@" &
launcher=$!
trap 'out_of_time=1; kill -USR1 $launcher' USR1
trap 'kill -TERM $launcher' TERM

while wait $launcher; status=$?; kill -0 $launcher 2>/dev/null; do :; done

if [ -n "${out_of_time:-}" ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
