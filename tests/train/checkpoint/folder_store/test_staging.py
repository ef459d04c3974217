import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dpl
from dpl.train.checkpoint import chunks
from dpl.train.checkpoint.folder_store import staging
from dpl.train.checkpoint.folder_store.division import Item
from support.ranks import on_ranks

_FORMS = st.tuples(
    st.lists(st.sampled_from([0, 1, 3, 70, 300]), max_size=2) | st.just([400_001]),
    st.sampled_from([torch.bool, torch.bfloat16, torch.float32, torch.complex128]),
)


def portion_of(tensors):
    return [Item({}, chunks.of(each)) for each in tensors]


def joined(item):
    parts = item.value.chunks
    starts = [0]
    for part in parts[:-1]:
        starts.append(starts[-1] + len(part.values))
    assert [sum(part.offsets) for part in parts] == starts
    return torch.cat([part.values for part in parts]) if parts[1:] else parts[0].values


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(_FORMS, max_size=8))
def test_each_save_copies_all_values_into_storages_of_their_own(forms):
    stage = staging.Staging()
    for part in forms, forms, forms[1:]:
        tensors = [torch.randint(2, shape).to(dtype).t() for shape, dtype in part]
        for tensor, item in zip(tensors, stage.copy(portion_of(tensors)), strict=True):
            assert torch.equal(joined(item), tensor)
            for _, values in item.value.chunks:  # torch's writer would copy any other
                assert values.untyped_storage().nbytes() == values.nbytes


@on_ranks("2-gpu")
def test_it_pins_little_more_than_it_copies():
    def pinned():
        return torch.cuda.host_memory_stats()["active_bytes.allocated"]

    # Each is just above a power of two.
    shapes = [(4097, 1024), *[(257, 1024)] * 9]
    tensors = [torch.full(shape, 1.0 + n, device=dpl.device()) for n, shape in enumerate(shapes)]
    torch.empty(1, pin_memory=True)
    before, staged = pinned(), staging.Staging().copy(portion_of(tensors))
    needed = sum(tensor.nbytes for tensor in tensors)
    assert needed <= pinned() - before <= 1.05 * needed
    assert all(map(torch.equal, map(joined, staged), (each.cpu() for each in tensors)))
