"""Loads lib/values.so into each process as soon as it has imported torch."""

import os
import sys

# values.so takes over each operator that has a CUDA kernel. The exceptions:
OPERATORS = (
    # Left alone, as they launch no kernel.
    "empty.*|resize_|resize_as_|set_|is_set_to|record_stream|_local_scalar_dense|is_pinned|_pin_memory"
    "|_fused_sdp_choice|_efficientzerotensor",
    # Taken over too, as they launch one past the dispatcher.
    "copy_|ldexp_?",
    # Computed at once, on copies: they read results to go on, or call a library that is not mocked.
    "nonzero.*|_?unique.*|masked_select|_linalg_.*|_fft_.*|_embedding_bag.*",
    # Likewise, for sparse tensors.
    "_coalesce|add_?|mul_?|div_?|_to_dense|native_norm",
)


class AfterTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        others = (each.find_spec(name, path, target) for each in sys.meta_path if each is not self)
        if spec := next(filter(None, others), None):
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), install(module))
        return spec


def install(torch):
    import ctypes

    library = ctypes.CDLL(os.path.join(os.environ["CUDA_MOCK_LIBRARIES"], "values.so"))
    library.cuda_mock_install(*(f"aten::({names})".encode() for names in OPERATORS))

    def sleep(cycles):  # a kernel that is no operator
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        library.cudaLaunchHostFunc(stream, library.usleep, cycles // 1000)

    torch._C._cuda_sleep = sleep


if os.environ.get("CUDA_MOCK_VALUES") == "1":
    sys.meta_path.insert(0, AfterTorch())
