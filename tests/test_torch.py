"""The private names of torch: where they are used, what they mean, and doing without them."""

import ast
import importlib.util
import pkgutil
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

import dpl
from dpl import _torch
from support.habits import HABITS
from support.oracle import assert_trains_as_one
from support.ranks import on_ranks

PRIVATE_ATTRIBUTES = {"_version", "_cdata", "_indices", "_non_persistent_buffers_set"}
WITH_A_FALLBACK = [
    "torch._C:_increment_version",
    "torch._C:_storage_Use_Count",
    "torch._C:_is_cow_tensor",
    "torch:_lazy_clone",
    "torch.nn.modules.batchnorm:_BatchNorm",
    "torch.optim.optimizer:_global_optimizer_pre_hooks",
    "torch._C._dynamo.eval_frame:set_code_exec_strategy",
]


def probed_without(*paths):
    """A second copy of the module, loaded as if torch lacked these names."""

    def resolve(path, real=pkgutil.resolve_name):
        return real("torch:no_such_name" if path in paths else path)

    spec = importlib.util.spec_from_file_location("probed", _torch.__file__)
    module = importlib.util.module_from_spec(spec)
    with mock.patch.object(pkgutil, "resolve_name", resolve):
        spec.loader.exec_module(module)
    return module


def private_names_in(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        else:
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        for first, *rest in (name.split(".") for name in names):
            of_torch = first in ("torch", "Tensor", "nn", "dist", "Optimizer")
            private = [part for part in rest if re.fullmatch(r"_[a-zA-Z]\w*", part)]
            if private and (of_torch or PRIVATE_ATTRIBUTES.intersection(private)):
                yield ".".join([first, *rest])


def test_no_other_module_uses_a_private_name():
    sample = "from torch.utils._pytree import tree_map\ntorch._foreach_add_(g._version)"
    assert len(list(private_names_in(sample))) == 3
    others = set(Path(dpl.__file__).parent.rglob("*.py")) - {Path(_torch.__file__)}
    assert [(path.name, n) for path in others for n in private_names_in(path.read_text())] == []


def test_this_torch_has_them_all():
    assert _torch.missing == [] or _torch.is_newer_than_tested()


@pytest.mark.parametrize(
    ("version", "newer"), [("2.9.1", False), ("2.16.9+cu130", False), ("3.0.0a0+git1", True)]
)
def test_versions_compare_as_numbers(version, newer):
    with mock.patch.object(torch, "__version__", version):
        assert _torch.is_newer_than_tested() == newer


@pytest.mark.parametrize("alias", [lambda t: t.data, lambda t: t[1:], torch.Tensor.numpy])
def test_one_alias_is_seen_for_as_long_as_it_lives(alias):
    tensor = torch.zeros(3)
    assert not _torch.may_have_outside_alias([tensor])
    held, inside = alias(tensor), tensor.data
    assert _torch.may_have_outside_alias([tensor, inside])
    del held
    assert _torch.may_have_outside_alias([torch.zeros(1), tensor])
    assert not _torch.may_have_outside_alias([tensor, inside])


@pytest.mark.parametrize(
    "write", [lambda t: t.data.add_(1), lambda t: t.numpy(), lambda t: torch._foreach_mul_([t], 2)]
)
def test_a_write_drops_the_mark_and_moves_nothing(write):
    tensor = torch.zeros(3)
    address = tensor.data_ptr()
    _torch.mark_copy_on_write(tensor)
    tensor.sum()
    assert _torch.is_copy_on_write(tensor)
    write(tensor)
    assert not _torch.is_copy_on_write(tensor)
    assert tensor.data_ptr() == address


def test_a_tasks_callback_runs_once_after_its_last_hook():
    seen, leaf = [], torch.ones(1, requires_grad=True)
    doubled = leaf * 2
    doubled.register_hook(lambda _: _torch.at_end_of_task(lambda: seen.append(leaf.grad.item())))
    leaf.register_hook(lambda _: seen.append(_torch.current_task() >= 0))
    doubled.backward()
    assert (seen, _torch.current_task(), _torch.current_node()) == ([True, 2], -1, None)


@pytest.mark.parametrize("inside_the_hook", [False, True])
def test_removing_a_gradient_hook_leaves_the_scripts_own(inside_the_hook):
    seen, leaf = [], torch.ones(1, requires_grad=True)
    remove = _torch.hook_gradient(leaf, lambda _: remove() if inside_the_hook else None)
    leaf.backward()
    remove()
    leaf.register_hook(lambda _: seen.append("script"))
    _torch.hook_gradient(leaf, lambda _: seen.append("dpl"))()
    leaf.backward()
    assert seen == ["script"]


def test_an_error_gives_the_missing_name_and_the_version():
    probed = probed_without("torch:_foreach_lerp_")
    assert probed.missing == ["torch._foreach_lerp_"]
    with pytest.raises(dpl.DplError) as caught:
        probed.foreach_lerp_([])
    assert f"torch._foreach_lerp_, which torch {torch.__version__} does not" in str(caught.value)


@on_ranks("2-shm", "2-mpi")
def test_the_fallbacks_train_as_one():
    probed = probed_without(*WITH_A_FALLBACK)
    assert len(probed.missing) == len(WITH_A_FALLBACK)
    assert probed.BatchNorm is _torch.BatchNorm
    compiling = probed.disable_compiler(lambda: torch.compiler.is_compiling())
    assert not torch.compile(lambda: compiling(), backend="eager")()
    with mock.patch.dict(vars(_torch), vars(probed)):
        for name in ("plain_loop_with_clipping", "editing_gradients_through_data_and_numpy"):
            for shard in (False, True):
                assert_trains_as_one(*HABITS[name], shard=shard)
