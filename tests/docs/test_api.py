"""docs/reference/api.md and the public docstrings agree with the code."""

import inspect
import re

import pytest

import api_docs
import dpl
from api_docs import Docstring

ENTRIES = dict(entry for name in dpl.__all__ for entry in api_docs.with_members(name))
each_entry = pytest.mark.parametrize("name", ENTRIES)


def function_of(name):
    """What a script calls under that name, if that has a signature of its own."""
    thing = ENTRIES[name]
    if inspect.isclass(thing):
        return None if name in api_docs.NOT_CONSTRUCTED else vars(thing).get("__init__")
    return thing.fget if isinstance(thing, property) else thing


def parameters_of(name):
    if (function := function_of(name)) is None:
        return []
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    parameters = inspect.signature(function).parameters.values()
    return [stars.get(each.kind, "") + each.name for each in parameters if each.name != "self"]


def test_the_page_is_up_to_date():
    assert api_docs.PAGE.read_text() == api_docs.page(), "run scripts/api-docs"


def test_the_page_has_every_public_name_once_and_no_other():
    headings = re.findall(r"^### `(\w+)`$", api_docs.PAGE.read_text(), re.MULTILINE)
    assert sorted(headings) == sorted(dpl.__all__), "see TOPICS in scripts/api_docs.py"


@each_entry
def test_every_parameter_is_described_in_order_and_no_other(name):
    described = Docstring.of(ENTRIES[name]).items("Args")
    assert [parameter for parameter, _ in described] == parameters_of(name)
    assert all(meaning for _, meaning in described)
    shown = re.findall(r"[( ](\**\w+): ", api_docs.signature(name, ENTRIES[name]))
    assert shown == parameters_of(name)


@each_entry
def test_a_docstring_has_its_parts(name):
    thing = ENTRIES[name]
    text, sections = Docstring.of(thing)
    summary, _, details = text.partition("\n\n")
    assert re.fullmatch(r"[A-Z].*\.", summary), "the first sentence stands alone, on one line"
    assert "Example" in sections
    is_class = inspect.isclass(thing)
    if not (name in api_docs.NOT_CONSTRUCTED or (is_class and issubclass(thing, Exception))):
        assert details.startswith(("Collective", "Not collective"))
    returns = not is_class and inspect.signature(function_of(name)).return_annotation is not None
    assert ("Returns" in sections) == returns
