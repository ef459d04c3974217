"""Writes docs/reference/api.md from the docstrings of `dpl.__all__`.

A docstring has a first sentence, further paragraphs, and then any of the sections `Args:`,
`Attributes:`, `Returns:` and `Example:`, whose lines are indented. tests/docs holds them to that.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import dpl

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "api.md"
# The page's order. A new public name needs a place here.
TOPICS = {
    "The job": "init run shutdown is_initialized rank size local_rank local_size device first "
    "new_group Group reset stats",
    "Training": "DistributedOptimizer WrappedOptimizer local join clip_grad_norm_ Lamb "
    "SyncBatchNorm convert_sync_batchnorm Pipeline",
    "Data and weights": "DataLoader MicrobatchLoader shared_rng set_weight average Mean",
    "Checkpoints": "save load state_dict Checkpointer should_stop",
    "Collectives": "allreduce broadcast allgather reduce_scatter alltoall send recv barrier "
    "broadcast_object allgather_object",
    "Errors": "DplError MismatchError PeerError StallError DplWarning",
}
NOT_CONSTRUCTED = {"Group", "WrappedOptimizer"}  # scripts get these from dpl
_NOT_RUN = {"run": "it starts a job of its own"}  # examples that cannot run on a rank
_TORCH_HOOKS = {"extra_repr"}  # public by name, but only torch calls them
_WIDTH = 100
_INTRODUCTION = """\
# API reference

<!-- Written by scripts/api-docs. Edit the docstrings, and run it again. -->

Every public name of `dpl`, with the text that `help()` gives. A *collective* call must be made by
all ranks of its group, in the same order, and blocks until they have made it. `dpl.__version__` is
the installed version, as a string.

The examples show a job of two ranks on CPUs, after `dpl.init()`. They take for granted a `model` of
the class `Net`, its halves `front` and `back`, a `loss_fn`, a wrapped optimizer `opt` with a
`scheduler`, a `dataset`, its `dpl.DataLoader` `loader`, a batch `x, y` of eight samples, and a
`train_step(x, y)`.
"""


class Docstring(NamedTuple):
    text: str
    sections: dict[str, str]

    @classmethod
    def of(cls, thing: object) -> "Docstring":
        whole = inspect.cleandoc(thing.__doc__ or "")
        text, *rest = re.split(r"^(Args|Attributes|Returns|Example):\n", whole, flags=re.MULTILINE)
        bodies = (textwrap.dedent(body).strip() for body in rest[1::2])
        return cls(text.strip(), dict(zip(rest[::2], bodies, strict=True)))

    def items(self, section: str) -> list[tuple[str, str]]:
        """The names and meanings that a section lists."""
        joined = re.sub(r"\n +", " ", self.sections.get(section, ""))
        parts = (line.partition(": ") for line in joined.splitlines())
        return [(name, meaning) for name, _, meaning in parts]


def with_members(name: str) -> Iterator[tuple[str, Any]]:
    """A public name's object and then, for a class, its own public methods and properties."""
    thing = getattr(dpl, name)
    yield name, thing
    if inspect.isclass(thing):
        for member, value in vars(thing).items():
            public = not member.startswith("_") and member not in _TORCH_HOOKS
            if public and (inspect.isfunction(value) or isinstance(value, property)):
                yield f"{name}.{member}", value


def signature(name: str, thing: Any) -> str:
    """Read from the source, since types print differently in each release of Python and torch."""
    if isinstance(thing, property):
        return f"{name}: {_returned(_definition(thing.fget))}"
    if not inspect.isclass(thing):
        definition = _definition(thing)
        head = name if "." in name else f"dpl.{name}"
        return _call(head, definition, f" -> {_returned(definition)}")
    if name in NOT_CONSTRUCTED:
        return f"class dpl.{name}"
    if "__init__" not in vars(thing):
        return f"class dpl.{name}({thing.__bases__[0].__name__})"
    return _call(f"class dpl.{name}", _definition(vars(thing)["__init__"]), "")


def _definition(function: Any) -> ast.FunctionDef:
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(definition, ast.FunctionDef)
    return definition


def _returned(definition: ast.FunctionDef) -> str:
    assert definition.returns is not None
    written = ast.unparse(definition.returns)
    if "contextmanager" in map(ast.unparse, definition.decorator_list):
        return written.replace("Iterator", "ContextManager")
    return written


def _call(head: str, definition: ast.FunctionDef, tail: str) -> str:
    listed = ast.unparse(definition.args).replace("'", '"').replace("=", " = ")
    # Only the commas between parameters are followed by a star, or by a name and its colon.
    parameters = [each for each in re.split(r", (?=\*|\w+:)", listed) if each not in ("", "self")]
    if len(line := f"{head}({', '.join(parameters)}){tail}") <= _WIDTH:
        return line
    return "\n".join([f"{head}(", *(f"    {each}," for each in parameters), f"){tail}"])


def _entry(name: str, thing: Any) -> Iterator[str]:
    yield f"{'####' if '.' in name else '###'} `{name}`"
    docstring = Docstring.of(thing)
    yield f"```text\n{signature(name, thing)}\n```"
    yield docstring.text
    for section, title in ("Args", "Argument"), ("Attributes", "Attribute"):
        if items := docstring.items(section):
            rows = (f"| `{item}` | {meaning} |" for item, meaning in items)
            yield "\n".join([f"| {title} | Meaning |", "|---|---|", *rows])
    if returns := docstring.sections.get("Returns"):
        yield f"**Returns:** {returns}"
    if example := docstring.sections.get("Example"):
        if reason := _NOT_RUN.get(name):
            yield f"<!-- not run: {reason} -->"
        yield f"```python\n{example}\n```"


def page() -> str:
    index, blocks = ["| Topic | Names |", "|---|---|"], []
    for topic, listed in TOPICS.items():
        names = listed.split()
        links = ", ".join(f"[`{name}`](#{name.lower()})" for name in names)
        index.append(f"| {topic} | {links} |")
        blocks.append(f"## {topic}")
        for name in names:
            for member in with_members(name):
                blocks += _entry(*member)
    return "\n\n".join([_INTRODUCTION.strip(), "\n".join(index), *blocks]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
