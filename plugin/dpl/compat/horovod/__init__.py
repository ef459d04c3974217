"""Horovod's PyTorch interface, on dpl's engine. `import horovod` leads here.

`common`, `runner` and `torch` have the modules that Horovod's users import. `engine` is private:
it turns their calls into operations of dpl.
"""

from dpl.compat.horovod.runner import run

__all__ = ["run"]
__version__ = "0.28.1"  # the release whose interface this is
