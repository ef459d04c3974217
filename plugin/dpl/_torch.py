"""Every private name of torch that dpl uses, each looked up once.

Where a name is missing, dpl uses a slower way with the same result. Where there is none, using the
feature raises an error that gives the name and torch's version.
"""

import pkgutil
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import attrgetter, methodcaller
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dpl.errors import DplError

OLDEST_TESTED, NEWEST_TESTED = (2, 10), (2, 16)
missing: list[str] = []


def is_newer_than_tested() -> bool:
    major, minor, *_ = torch.__version__.split(".")
    return (int(major), int(minor)) > NEWEST_TESTED


def _optional(path: str) -> Any:
    """`path` is "module:attribute". None if it is missing."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        missing.append(path.replace(":", "."))
        return None


def _required(path: str) -> Any:
    return _optional(path) or _refusal(missing[-1])


def _attribute(sample: object, name: str) -> Callable[[Any], Any]:
    """A getter for what instances such as `sample` have."""
    if hasattr(sample, name):
        return attrgetter(name)
    missing.append(f"{type(sample).__module__}.{type(sample).__name__}.{name}")
    return _refusal(missing[-1])


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        tested = "{}.{} to {}.{}".format(*OLDEST_TESTED, *NEWEST_TESTED)
        raise DplError(
            f"dpl needs {name}, which torch {torch.__version__} does not have. Install a newer "
            f"dpl, or a torch that it is tested with: {tested}."
        )

    return refuse


def _sample() -> Tensor:
    return torch.zeros(1, device="cpu")


# Autograd.

current_task: Callable[[], int] = _required("torch._C:_current_graph_task_id")
current_node: Callable[[], Any] = _required("torch._C:_current_autograd_node")
# Each thread numbers the nodes that it makes. This gives the next number, and the other a node's.
next_node_number: Callable[[], int] = _required("torch._C:_autograd._get_sequence_nr")
node_number: Callable[[Any], int] = methodcaller("_sequence_nr")
at_end_of_task: Callable[[Callable[[], None]], None] = _required(
    "torch.autograd:Variable._execution_engine.queue_callback"
)
inference_mode = _optional("torch._C:_InferenceMode") or torch.inference_mode  # which is slower
no_autocast = _required("torch._C:_DisableAutocast")
version: Callable[[Tensor], int] = _attribute(_sample(), "_version")
increment_versions: Callable[[Iterable[Tensor]], None] = (
    _optional("torch._C:_increment_version") or torch.autograd.graph.increment_version
)
# The node of activation checkpointing with use_reentrant=True.
ReentrantNode: Any = _optional("torch.utils.checkpoint:CheckpointFunction._backward_cls")
# The node on either side of a module that has a full backward hook. It changes no value.
ModuleHookNode: Any = _optional("torch.nn.modules._functions:BackwardHookFunction._backward_cls")
_RUN_BACKWARD = "_engine_run_backward"
_run_backward = _required(f"torch.autograd:{_RUN_BACKWARD}")


def wrap_backward(wrapper: Callable[[Callable[[Any], Any], Any, Any, Any], Any]) -> None:
    """Has each backward() go through `wrapper(run, roots, gradients, inputs)`, but no grad().

    `run` takes the roots' gradients.
    """
    if f"torch.autograd.{_RUN_BACKWARD}" in missing:
        _run_backward()
    earlier = getattr(torch.autograd, _RUN_BACKWARD)  # which another library may have wrapped

    def run(roots: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("accumulate_grad"):
            return earlier(roots, *args, **kwargs)
        gradients = args[0] if args else kwargs.pop("grad_tensors")
        inputs = args[3] if len(args) > 3 else kwargs.get("inputs", ())
        return wrapper(
            lambda given: earlier(roots, tuple(given), *args[1:], **kwargs),
            roots,
            gradients,
            inputs,
        )

    setattr(torch.autograd, _RUN_BACKWARD, disable_compiler(run))


_UNPACKING_FROM_CPU = torch.autograd.graph.save_on_cpu().unpack_hook.__code__


def saved(node: Any, name: str) -> Any:
    """Returns what a node has saved for backward, or None if that cannot be read as it is.

    Unpacking a tensor through a hook may repeat a forward pass, as under activation checkpointing,
    or use up an offloaded copy. Only the hook of torch's save_on_cpu is known to do neither.
    """
    raw = getattr(node, f"_raw_saved_{name}", None)
    hook = None if raw is None else getattr(raw, "unpack_hook", True)
    if hook is not None and getattr(hook, "__code__", None) is not _UNPACKING_FROM_CPU:
        return None
    try:
        return getattr(node, f"_saved_{name}", None)
    except RuntimeError:  # the graph has been freed, which backward() will say itself
        return None


def base_of(tensor: Tensor) -> Tensor:
    """Returns the tensor that this one is a view of, or else itself."""
    base: Tensor | None = getattr(tensor, "_base", None)
    return tensor if base is None else base


def output_shape(node: Any, number: int) -> Sequence[int]:
    """Returns the shape of a result of the operation that has made this node."""
    return list(node._input_metadata[number].shape)


def hook_after_accumulating(
    parameter: Tensor, hook: Callable[[Tensor], None]
) -> torch.utils.hooks.RemovableHandle:
    """Hooks frozen parameters too. torch refuses those, but keeps a hook that is there already."""
    is_trained = parameter.requires_grad
    parameter.requires_grad_(True)
    handle: torch.utils.hooks.RemovableHandle = parameter.register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(is_trained)
    # After swap_tensors, torch has added the hook to a dict that autograd no longer calls.
    parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks  # links it again
    return handle


def count_hooks_after_accumulating(parameters: Iterable[Tensor]) -> int:
    return sum(map(len, filter(None, map(attrgetter("_post_accumulate_grad_hooks"), parameters))))


def hook_gradient(parameter: Tensor, hook: Callable[[Tensor], object]) -> Callable[[], None]:
    """As `register_hook`, also after swap_tensors. Returns the call that removes the hook."""
    handle: torch.utils.hooks.RemovableHandle = parameter.register_hook(
        torch.utils.hooks.unserializable_hook(hook)  # or torch.save would warn of it
    )
    parameter._backward_hooks = parameter._backward_hooks

    def remove() -> None:
        handle.remove()
        # autograd would go on entering Python for the empty dict, in every pass. But a node that is
        # running may be in the middle of calling that dict.
        if not parameter._backward_hooks and current_node() is None:
            parameter._backward_hooks = None

    return remove


# Arithmetic on lists of tensors.

foreach_add_ = _required("torch:_foreach_add_")
foreach_addcmul_ = _required("torch:_foreach_addcmul_")
foreach_copy_ = _required("torch:_foreach_copy_")
foreach_lerp_ = _required("torch:_foreach_lerp_")
foreach_mul = _required("torch:_foreach_mul")
foreach_mul_ = _required("torch:_foreach_mul_")
foreach_norm = _required("torch:_foreach_norm")
foreach_sqrt = _required("torch:_foreach_sqrt")
foreach_sub = _required("torch:_foreach_sub")
foreach_sub_ = _required("torch:_foreach_sub_")

# Nested containers.

tree_leaves = _required("torch.utils._pytree:tree_leaves")
tree_map = _required("torch.utils._pytree:tree_map")
tree_map_only = _required("torch.utils._pytree:tree_map_only")

# Tensor subclasses.

ignoring_subclasses = _required("torch._C:DisableTorchFunctionSubclass")

# A tensor's memory.

UNPICKLES_STORAGE = "torch.storage", "_load_from_bytes"  # it takes what torch.save writes
stored_indices: Callable[[Tensor], Tensor] = _required("torch:Tensor._indices")
stored_values: Callable[[Tensor], Tensor] = _required("torch:Tensor._values")
dlpack_exchange_table = _optional("torch:Tensor.__dlpack_c_exchange_api__")
raw_cuda_stream: Callable[[int], int] | None = (
    _optional("torch._C:_cuda_getCurrentRawStream") if torch.version.cuda else None
)
current_cuda_device: Callable[[], int] | None = (
    _optional("torch._C:_cuda_getDevice") if torch.version.cuda else None
)
_use_count = _optional("torch._C:_storage_Use_Count")
_storage_address = _optional("torch._C:_storage_address")
_lazy_clone = _optional("torch:_lazy_clone")
_is_cow = _optional("torch._C:_is_cow_tensor")


def _count_users(tensor: Tensor) -> int:
    tensor.untyped_storage()  # this Python object may count, and then does so for good
    return int(_use_count(_storage_address(tensor)))


def _users_of_unshared_memory() -> tuple[int, int] | None:
    """Before and after Python has looked at it. They differ between versions of torch."""
    if _use_count is None or _storage_address is None:
        return None
    tensor = _sample()
    unseen, seen, alias = _use_count(_storage_address(tensor)), _count_users(tensor), tensor.data
    return (unseen, seen) if _count_users(alias) == seen + 1 else None


_UNSHARED = _users_of_unshared_memory()
# For csrc: the call that finds a tensor's storage, the call that counts that storage's users, and
# the count for a tensor with no alias. Where torch cannot tell, every tensor seems to have one.
alias_probe: tuple[Callable[[Tensor], int], Callable[[int], int], int] = (
    (id, int, 0) if _UNSHARED is None else (_storage_address, _use_count, _UNSHARED[0])
)


def counter_of_users(tensor: Tensor) -> Callable[[], object]:
    """Returns a call whose result changes with each tensor that comes to share the memory.

    If torch cannot tell, it changes at every call. The caller must keep the tensor alive.
    """
    if _UNSHARED is None:
        return object
    tensor.untyped_storage()  # see `_count_users`
    return partial(_use_count, _storage_address(tensor))


def may_share_memory(tensors: Iterable[Tensor]) -> list[bool]:
    """Says of each whether any other tensor may reach its memory."""
    storage_of, users_of, if_unshared = alias_probe
    return [users > if_unshared for users in map(users_of, map(storage_of, tensors))]


def may_have_outside_alias(tensors: Sequence[Tensor]) -> bool:
    """Can some tensor that is not among these reach their memory?"""
    if _UNSHARED is None:
        return True
    unseen, seen = _UNSHARED
    storages = list(map(_storage_address, tensors))
    if max(map(_use_count, storages), default=0) <= unseen:
        return False
    inside = Counter(storages)
    return any(
        _count_users(tensor) - seen >= inside[storage]
        for storage, tensor in dict(zip(storages, tensors, strict=True)).items()
    )


def _marks_show_writes() -> bool:
    if _lazy_clone is None or _is_cow is None:
        return False
    _lazy_clone(tensor := _sample())
    marked = _is_cow(tensor)
    tensor.data.add_(1)
    return bool(marked and not _is_cow(tensor))


_CAN_MARK = _marks_show_writes()


def mark_copy_on_write(tensor: Tensor) -> None:
    """With no second owner, so the first write drops the mark and copies nothing. For the CPU."""
    # Memory that torch does not own cannot be marked.
    if _CAN_MARK and tensor.untyped_storage().resizable() and not tensor.is_shared():
        _lazy_clone(tensor.detach())


def is_copy_on_write(tensor: Tensor) -> bool:
    return _CAN_MARK and bool(_is_cow(tensor))


# Modules.

if TYPE_CHECKING:
    from torch.nn.modules.batchnorm import _BatchNorm

    BatchNorm = _BatchNorm
else:
    BatchNorm = _optional("torch.nn.modules.batchnorm:_BatchNorm") or nn.BatchNorm1d.__base__
NormBase: Any = BatchNorm.__base__  # of instance norm too
own_children: Callable[[nn.Module], dict[str, Any]] = _attribute(nn.Module(), "_modules")
own_parameters: Callable[[nn.Module], dict[str, Any]] = _attribute(nn.Module(), "_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = _attribute(nn.Module(), "_buffers")
non_persistent: Callable[[nn.Module], set[str]] = _attribute(
    nn.Module(), "_non_persistent_buffers_set"
)
STATE_DICT_METADATA = "_metadata"  # an attribute that a state dict may lack
# Attributes by which a script keeps DDP away from some of a model.
DDP_IGNORES_NAMES, DDP_IGNORES_TENSOR = "_ddp_params_and_buffers_to_ignore", "_ddp_ignored"


def wrap_calls_of_batch_norm(wrapper: Callable[[Any, nn.Module, Any, Any], Any]) -> None:
    """Has each call of such a layer go through `wrapper(plain call, layer, args, kwargs)`."""
    _attribute(nn.Module(), "_call_impl")(nn.Module())  # which raises if torch lacks it

    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return wrapper(super(BatchNorm, self)._call_impl, self, args, kwargs)  # type: ignore[misc]

    BatchNorm._call_impl = call  # type: ignore[method-assign]


def watch_module_calls(callback: Callable[[nn.Module], None]) -> Callable[[], None]:
    """Calls back before modules run, until the returned function is called.

    A global hook would make the compiler start over, so then it sees only compiled modules.
    """
    if not may_be_compiling():
        return nn.modules.module.register_module_forward_pre_hook(lambda m, _: callback(m)).remove
    compiled = sys.modules["torch._dynamo.eval_frame"].OptimizedModule
    earlier = compiled.__call__

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        callback(module)
        return earlier(module, *args, **kwargs)

    compiled.__call__ = call
    return partial(setattr, compiled, "__call__", earlier)


def members_of(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    return own_children(module), own_parameters(module), own_buffers(module)


def module_load_steps(module: nn.Module) -> list[object]:
    """Lists the functions that see a module's entries before they are copied. None: unknown."""
    hooks = getattr(module, "_load_state_dict_pre_hooks", {0: None}).values()
    own = getattr(module, "_load_from_state_dict", None)
    return [own, *(getattr(each, "hook", each) for each in hooks)]


def module_load_post_hooks(module: nn.Module) -> list[object]:
    """Lists the hooks that run after load_state_dict. None: unknown."""
    return list(getattr(module, "_load_state_dict_post_hooks", {0: None}).values())


def is_library_code(function: object) -> bool:
    """Says whether it is torch's or dpl's own, whose loading takes large tensors as they come."""
    return str(getattr(function, "__module__", "")).partition(".")[0] in ("torch", "dpl")


# Optimizers. Making one to probe would import torch's compiler.

_global_pre_hooks = _optional("torch.optim.optimizer:_global_optimizer_pre_hooks")
with_step_hooks = _required("torch.optim:Optimizer.profile_hook_step")


_loader_iterator = _optional("torch.utils.data.dataloader:_BaseDataLoaderIter")


def may_have_step_pre_hooks(optimizer: Optimizer) -> bool:
    """dpl's own global hooks do not count, since they read no gradient and no buffer."""
    own = getattr(optimizer, "_optimizer_step_pre_hooks", True)
    if own or _global_pre_hooks is None:
        return True
    return any(
        not str(getattr(hook, "__module__", "")).startswith("dpl.")
        for hook in _global_pre_hooks.values()
    )


def loader_methods() -> list[tuple[type, str]]:
    """Lists the methods in which a script waits for torch's DataLoader: its start, and a batch."""
    iterators = [(_loader_iterator, "__next__")] if _loader_iterator else []
    return [(torch.utils.data.DataLoader, "__iter__"), *iterators]


def clipping_cells() -> list[Any]:
    """Lists the cells in which torch's public clipping functions keep their undecorated selves.

    What is put there is called under whatever name the script has imported the function.
    """
    names = "get_total_norm", "clip_grads_with_norm_", "clip_grad_value_"
    return [
        cell
        for function in (getattr(torch.nn.utils, name) for name in names)
        for cell in function.__closure__ or ()
        if cell.cell_contents is getattr(function, "__wrapped__", None)
    ]


def may_have_step_hooks(optimizer: Optimizer) -> bool:
    after = getattr(optimizer, "_optimizer_step_post_hooks", True)
    return bool(after) or may_have_step_pre_hooks(optimizer)


def run_first_after_step(optimizer: Optimizer, handle: torch.utils.hooks.RemovableHandle) -> None:
    vars(optimizer)["_optimizer_step_post_hooks"].move_to_end(handle.id, last=False)


def optimizer_load_hooks(optimizer: Optimizer) -> list[object]:
    """Lists the hooks around load_state_dict. None: unknown."""
    names = (f"_optimizer_load_state_dict_{when}_hooks" for when in ("pre", "post"))
    return [hook for name in names for hook in getattr(optimizer, name, {0: None}).values()]


def is_class_step(step: Any, optimizer: Optimizer) -> bool:
    """Says whether `step` is the class's own, under nothing but an LR scheduler's wrapper."""
    inner = step.__wrapped__ if hasattr(step, "_wrapped_by_lr_sched") else step
    return getattr(inner, "__func__", inner) is type(optimizer).step


def note_step(optimizer: Optimizer) -> None:
    """As a scheduler's own wrapper of step() would. Without it, the scheduler warns."""
    vars(optimizer)["_opt_called"] = True


def without_step_hooks(step: Any) -> Any:
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def keep_step_hooks_off(step: Callable[..., Any]) -> None:
    vars(step)["hooked"] = True


def before_clipping(note: Callable[[Any, float, Tensor], None]) -> Callable[[], None]:
    """Reports the parameters, the limit and the norm of torch's clip_grad_norm_, however imported.

    Returns the call that ends this.
    """
    module: Any = torch.nn.utils.clip_grad
    earlier = _required("torch.nn.utils.clip_grad:_clip_grads_with_norm_")

    def clip(parameters: Any, max_norm: float, total_norm: Tensor, *args: Any) -> None:
        if not torch.compiler.is_compiling():
            note(parameters, max_norm, total_norm)
        earlier(parameters, max_norm, total_norm, *args)

    module._clip_grads_with_norm_ = clip
    return partial(setattr, module, "_clip_grads_with_norm_", earlier)


# The dispatcher.

CAST = "_to_copy"
destroy_library: Callable[[Any], None] = _required("torch.library:Library._destroy")

# The profiler. This flag changes, so it is read from its module each time.

_PROFILING = "_is_profiler_enabled"
_optional(f"torch.autograd.profiler:{_PROFILING}")
is_profiling = partial(vars(torch.autograd.profiler).get, _PROFILING, False)

# The compiler.

_set_strategy = _optional("torch._C._dynamo.eval_frame:set_code_exec_strategy")
_strategy = _optional("torch._C._dynamo.eval_frame:_FrameExecStrategy")
_skip = _optional("torch._C._dynamo.eval_frame:_FrameAction.SKIP")


def may_be_compiling() -> bool:
    """Has the script called torch.compile? Asking must not import the compiler."""
    module = sys.modules.get("torch._dynamo.eval_frame")
    backends = getattr(module, "cached_backends", None)
    return module is not None and (backends is None or any(map(callable, [*backends.values()])))


def before_compiling(callback: Callable[[Any], None]) -> bool:
    """Has the compiler call back before it reads a frame, if it can. This imports the compiler."""
    try:
        handler = pkgutil.resolve_name("torch._dynamo.callback:callback_handler")
        if callback not in handler.start_callbacks:  # torch.compiler.reset() removes it
            handler.register_start_callback(callback)
    except (ImportError, AttributeError):
        return False
    return True


def below_compiler(module: nn.Module) -> nn.Module:
    """The module that torch.compile has wrapped, else `module` itself."""
    return getattr(module, "_orig_mod", module)


def constant_for_compiler(function: Callable[..., Any]) -> Any:
    """As `torch.compiler.assume_constant_result`, which imports the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def disable_compiler(function: Callable[..., Any]) -> Any:
    """As `torch.compiler.disable`, which imports the compiler and slows each call."""
    if None in (_set_strategy, _strategy, _skip):
        return torch.compiler.disable(function)
    _set_strategy(function.__code__, _strategy(_skip, _skip))
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=None)
    return function


# torch.distributed.

_ATTACH_RECORDER = "_maybe_attach_flight_recorder"  # which older releases lack


def keep_flight_recorder_off(group_type: type) -> None:
    """Has torch attach its flight recorder to every new group but those of this type.

    The recorder needs a backend of C++ below the group, and sees no call that a Python class
    handles. torch means to skip such a group, but only if it lists no devices.
    """
    c10d = torch.distributed.distributed_c10d
    if (attach := getattr(c10d, _ATTACH_RECORDER, None)) is None:
        return

    def attach_to_others(group: object, *args: Any, **kwargs: Any) -> None:
        if not isinstance(group, group_type):
            attach(group, *args, **kwargs)

    setattr(c10d, _ATTACH_RECORDER, attach_to_others)


# torch.distributed.checkpoint. Importing it is slow too.

PICKLED_IN_CHECKPOINTS = (
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING",
    "torch.serialization._get_layout",
)


# FSDP2. Importing it is slow, so its names are looked up on the objects that a script brings.


def fsdp_units(module: Any) -> list[Any]:
    """Lists the groups of parameters that FSDP gathers together for this module."""
    try:
        state = module._get_fsdp_state()
        if hasattr(state, "_fsdp_param_groups"):
            return list(state._fsdp_param_groups)
        return list(filter(None, [state._fsdp_param_group]))
    except AttributeError as error:
        _refusal(f"FSDP's {error.name}")()


def fsdp_whole_parameters(unit: Any) -> list[tuple[str, Tensor, bool]]:
    """Lists the name and the whole copy of each, and whether FSDP will reduce a gradient of it."""
    reduces_all = getattr(unit, "reduce_scatter_unused_params", False)
    try:
        return [
            (
                each._param_fqn,
                whole,
                reduces_all
                or whole.grad is not None
                or each.unsharded_accumulated_grad is not None,
            )
            for each in unit.fsdp_params
            if (whole := getattr(each, "_unsharded_param", None)) is not None
        ]
    except AttributeError as error:
        _refusal(f"FSDP's {error.name}")()


def before_fsdp_reduces(unit: Any, callback: Callable[[Any], None]) -> None:
    """Calls back with the unit, while it still has its gradients. Only the last callback stays."""
    reference, plain = weakref.ref(unit), type(unit).post_backward

    def post_backward(*args: Any) -> Any:
        callback(alive := reference())
        return plain(alive, *args)

    unit.post_backward = disable_compiler(post_backward)


def fsdp_collectives(unit: Any) -> tuple[Any, Any]:
    """FSDP has public setters alone, and those refuse a module with several meshes."""
    try:
        return unit._all_gather_comm, unit._reduce_scatter_comm
    except AttributeError as error:
        _refusal(f"FSDP's {error.name}")()


def is_default_fsdp_collective(collective: Any) -> bool:
    """Says whether it is FSDP's own plain one, and none that the script has chosen."""
    module = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_collectives")
    names = "DefaultAllGather", "DefaultReduceScatter"
    return any(type(collective) is getattr(module, name, None) for name in names)


def set_fsdp_collectives(unit: Any, all_gather: Any, reduce_scatter: Any) -> None:
    unit._all_gather_comm, unit._reduce_scatter_comm = all_gather, reduce_scatter
