"""Loads values.so into each process as soon as it has imported torch.

Python imports this file at its start, since scripts/mock-gpus puts the folder on PYTHONPATH.
"""

import os
import sys


class AfterTorch:
    """An import hook that finds torch by the other hooks, and adds a step to its loading."""

    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        others = (each.find_spec(name, path, target) for each in sys.meta_path if each is not self)
        if spec := next(filter(None, others), None):
            execute = spec.loader.exec_module

            def execute_and_install(module):
                execute(module)
                install(module)

            spec.loader.exec_module = execute_and_install
        return spec


def install(torch):
    import ctypes

    library = ctypes.CDLL(os.path.join(os.environ["CUDA_MOCK_LIBRARIES"], "values.so"))
    library.cuda_mock_install()

    def sleep(cycles):
        """torch's is a kernel but no operator. The mock's clock has 1,000 cycles a microsecond."""
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        library.cudaLaunchHostFunc(stream, library.usleep, cycles // 1000)

    torch._C._cuda_sleep = sleep


if os.environ.get("CUDA_MOCK_VALUES") == "1":
    sys.meta_path.insert(0, AfterTorch())
