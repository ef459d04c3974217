"""Implements Horovod's DistributedOptimizer, which reduces in `step` or `synchronize`."""

import copyreg
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dpl import _torch
from dpl.comm import tensors
from dpl.comm.no_compile import no_compile
from dpl.compat.horovod.adapters import calls, session
from dpl.compat.horovod.adapters.gradients import Gradients
from dpl.compat.horovod.adapters.reductions import Adasum, Average, Sum, op_name
from dpl.compat.horovod.common.process_sets import ProcessSet, global_process_set
from dpl.compat.horovod.torch import mpi_ops
from dpl.compat.horovod.torch.compression import Compression
from dpl.train import seams
from dpl.train.batch_norm import interception
from dpl.train.replicas.copying import parameters_of

_BUILT_IN_COMPRESSIONS = {
    Compression.none: None,
    Compression.fp16: torch.float16,
    Compression.bf16: torch.bfloat16,
}


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """An optimizer of the same kind, with the same groups, state and hooks, that reduces first.

    It broadcasts nothing. `groups` and `sparse_as_dense` are hints that dpl has no use for.
    """
    if not isinstance(optimizer, Optimizer):
        raise ValueError(f"expected a torch optimizer, not a {type(optimizer).__name__}")
    if seams.is_wrapped(optimizer) or type(optimizer).step is _Methods.step:
        raise ValueError("this optimizer is already wrapped by DistributedOptimizer")
    if op_name(op) != "Average" and gradient_predivide_factor != 1:
        raise ValueError("gradient_predivide_factor needs op=hvd.Average")
    if not gradient_predivide_factor > 0:
        raise ValueError(f"gradient_predivide_factor must be above 0: {gradient_predivide_factor}")
    if num_groups:
        warnings.warn("num_groups is deprecated; use groups", DeprecationWarning, stacklevel=2)
    _check_groups((num_groups or None) if groups is None else groups)
    names = {} if named_parameters is None else _given_names(named_parameters, optimizer)
    session.for_query()
    if process_set.included() is None:
        session.scheduler_of(process_set)  # raises, with the remedy
    if op == Adasum:
        calls.check_adasum(process_set)

    plain = type(optimizer)
    methods = {name: value for name, value in vars(_Methods).items() if callable(value)}
    wrapper: Any = object.__new__(
        type(plain.__name__, (plain,), {**methods, "__module__": "horovod.torch.optimizer"})
    )
    vars(wrapper).update(
        vars(optimizer),
        op=op,
        gradient_predivide_factor=gradient_predivide_factor,
        sparse_as_dense=sparse_as_dense,
        process_set=process_set,
        _compression=compression,
        _parameter_names=names,
        _dpl_original=optimizer,
        _dpl_gradients=None,
        _dpl_synchronized=False,
        _dpl_skipping=False,
    )
    vars(wrapper).pop("step", None)  # an earlier LR scheduler's, which leads to the plain step
    wrapper.set_backward_passes_per_step(backward_passes_per_step)
    named = wrapper._dpl_name_parameters()
    if process_set.included() and len(process_set.ranks) > 1:
        wrapper._dpl_gradients = _hook(wrapper, named)
        weakref.finalize(wrapper, wrapper._dpl_gradients.unhook).atexit = False
        interception.warn_of_torchs_layer(wrapper, "Use hvd.SyncBatchNorm in its place.")
    return wrapper


def _hook(wrapper: Any, named: dict[Tensor, str]) -> Gradients:
    compression, factor = wrapper._compression, float(wrapper.gradient_predivide_factor)
    built_in = [dtype for each, dtype in _BUILT_IN_COMPRESSIONS.items() if each is compression]
    reduce_all = None
    if not built_in or wrapper.op not in (Average, Sum):
        reduce_all = partial(
            mpi_ops.grouped_allreduce,
            compression=compression,
            op=wrapper.op,
            prescale_factor=1 / factor,
            postscale_factor=factor,
            process_set=wrapper.process_set,
        )
    return Gradients(
        named,
        wrapper.process_set,
        wrapper.op,
        factor,
        built_in[0] if built_in else None,
        wrapper.backward_passes_per_step,
        reduce_all,
    )


def _given_names(named_parameters: Iterable[Any], optimizer: Optimizer) -> dict[Tensor, str]:
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(
            "named_parameters must yield (name, parameter) tuples, as model.named_parameters() does"
        )
    if repeated := [
        name for name, count in Counter(name for name, _ in pairs).items() if count > 1
    ]:
        raise ValueError(f"named_parameters repeats the names {', '.join(map(str, repeated))}")
    names = {parameter: str(name) for name, parameter in pairs}
    if unnamed := [p for p in parameters_of(optimizer) if p not in names]:
        raise ValueError(
            f"named_parameters leaves out {len(unnamed)} of the optimizer's parameters, the first "
            f"of shape {tuple(unnamed[0].shape)}"
        )
    return names


def _check_groups(groups: Any) -> None:
    if groups is None or (isinstance(groups, Integral) and int(groups) > 0):
        return
    if not isinstance(groups, list) or not all(isinstance(each, Iterable) for each in groups):
        raise ValueError(f"groups must be a positive int or lists of parameters, not {groups!r}")
    members = [member for group in groups for member in group]
    if not all(isinstance(member, Tensor) for member in members):
        raise ValueError("the lists in groups must hold parameters")
    if len(set(members)) < len(members):
        raise ValueError("groups lists a parameter twice")


class _Methods:
    """The wrapper's methods. They are copied, so that its `super()` is the plain optimizer."""

    @no_compile
    def step(self: Any, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        plain_step = partial(type(self._dpl_original).step, self, **options)
        if closure is not None:
            plain_step = partial(plain_step, self._dpl_reducing(closure))
        gradients = self._dpl_gradients
        _torch.note_step(self._dpl_original)  # for an LR scheduler made before wrapping
        if gradients is None:
            return plain_step()
        if self.op == Adasum:
            return self._dpl_merge_changes(plain_step)
        reduces = closure is None and not self._dpl_skipping
        if reduces and self._dpl_is_synchronized():
            warnings.warn(
                "optimizer.step() called without optimizer.skip_synchronize() after "
                "optimizer.synchronize(), so the gradients are reduced a second time",
                stacklevel=2,
            )
        try:
            if reduces:
                self.synchronize()
            return plain_step()
        finally:
            self._dpl_start_afresh()

    # Or torch would wrap it, and run the step's hooks both here and in the plain step.
    _torch.keep_step_hooks_off(step)

    @no_compile
    def synchronize(self: Any) -> None:
        """Leaves the reduced gradients in `p.grad`, for clipping or unscaling."""
        if (gradients := self._dpl_gradients) is not None and self.op != Adasum:
            if not gradients.ids.issuperset(map(id, parameters_of(self))):
                gradients.adopt(self._dpl_name_parameters())
            gradients.synchronize()
            self._dpl_synchronized = True

    @contextmanager
    def skip_synchronize(self: Any) -> Iterator[None]:
        """`step` does not communicate in here. Call `synchronize` first."""
        if self.op == Adasum and self._dpl_gradients is not None:
            raise AssertionError("Adasum merges weight changes within step(), so it cannot skip")
        earlier, self._dpl_skipping = self._dpl_skipping, True
        try:
            yield
        finally:
            self._dpl_skipping = earlier

    def zero_grad(self: Any, *arguments: Any, **options: Any) -> None:
        if self._dpl_gradients is not None and self._dpl_gradients.due:
            raise AssertionError(
                "zero_grad() was called between backward() and step() or synchronize()"
            )
        self._dpl_start_afresh()
        type(self._dpl_original).zero_grad(self, *arguments, **options)

    def set_backward_passes_per_step(self: Any, passes: int) -> None:
        if not passes > 0:
            raise ValueError(f"backward_passes_per_step must be above 0, not {passes}")
        self.backward_passes_per_step = passes
        if self._dpl_gradients is not None:
            self._dpl_gradients.set_passes_per_step(passes)

    def load_state_dict(self: Any, *arguments: Any, **options: Any) -> None:
        self._dpl_start_afresh()
        type(self._dpl_original).load_state_dict(self, *arguments, **options)
        # Loading makes new groups, and an earlier LR scheduler reaches them through the original.
        vars(self._dpl_original).update(state=self.state, param_groups=self.param_groups)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        """A copy is a plain optimizer."""
        arguments = type(self._dpl_original), object, None
        return vars(copyreg)["_reconstructor"], arguments, self.__getstate__()

    def _dpl_is_synchronized(self: Any) -> bool:
        return bool(self._dpl_synchronized) and not self._dpl_gradients.has_new_passes

    def _dpl_start_afresh(self: Any) -> None:
        self._dpl_synchronized = False
        if self._dpl_gradients is not None:
            self._dpl_gradients.forget_passes()

    def _dpl_name_parameters(self: Any) -> dict[Tensor, str]:
        names = self._parameter_names
        return {
            parameter: names.setdefault(parameter, f"allreduce.noname.{place}")
            for place, parameter in enumerate(parameters_of(self))
        }

    def _dpl_reducing(self: Any, closure: Callable[[], Any]) -> Callable[[], Any]:
        """Wraps a closure so that all ranks get one gradient and loss, as a line search needs."""
        if self._dpl_gradients is None or self._dpl_skipping or self.op == Adasum:
            return closure

        def evaluate() -> Any:
            self._dpl_start_afresh()
            loss = closure()
            if not self._dpl_is_synchronized():
                self.synchronize()
            if loss is None:
                return None
            own = (
                loss.detach()
                if isinstance(loss, Tensor)
                else torch.tensor(loss, dtype=torch.float64)
            )
            op = Sum if self.op == Sum else Average
            common = mpi_ops.allreduce(own, name="closure", op=op, process_set=self.process_set)
            return common if isinstance(loss, Tensor) else common.item()

        return evaluate

    def _dpl_merge_changes(self: Any, plain_step: Callable[[], Any]) -> Any:
        """Lets each rank step alone, and merges the changes of the weights by Adasum."""
        named = self._dpl_name_parameters()
        parameters = sorted((p for p in named if p.requires_grad), key=named.__getitem__)
        batches = list(tensors.by_device_and_dtype(parameters).values())
        starts = [[p.detach().clone() for p in batch] for batch in batches]
        loss = plain_step()
        with torch.no_grad():
            for batch, start in zip(batches, starts, strict=True):
                changes = mpi_ops.grouped_allreduce(
                    _torch.foreach_sub(batch, start), compression=self._compression, op=Adasum
                )
                _torch.foreach_add_(start, changes)
                _torch.foreach_copy_(batch, start)
        self._dpl_gradients.mark_reduced()
        return loss
