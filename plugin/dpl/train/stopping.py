"""Lets all ranks learn at the same step that the job has been asked to stop."""

import torch

from dpl.comm.no_compile import no_compile
from dpl.train.sums import sum_over_ranks
from dpl_launcher.runtime import reporting


@no_compile
def should_stop() -> bool:
    """Tells all ranks, at the same step, whether the job has been asked to stop.

    Collective over the whole job. Until the first call, SIGTERM ends the job as usual. From then
    on, stopping is left to the script.

    Returns:
        True once any rank has had SIGTERM or SIGUSR1, or LSF's or SGE's signal to stop.

    Example:
        if dpl.should_stop():
            dpl.save("run.pt", model=model, optimizer=opt)
            sys.exit()
    """
    asked = torch.tensor([reporting.stop_requested()], dtype=torch.int64, device="cpu")
    if is_asked := bool(sum_over_ranks(asked, "should_stop", None)):
        reporting.note_script_is_told()
    return is_asked
