"""What is wrong raises and what is slow warns, unless DPL_STRICT says otherwise."""

import pytest

import dpl
from dpl.comm.warn import refuse, warn


@pytest.mark.parametrize(
    ("strict", "raising"), [(None, [refuse]), ("", [refuse]), ("0", []), ("1", [refuse, warn])]
)
@pytest.mark.parametrize("tell", [refuse, warn])
def test_the_variable_chooses_between_error_and_warning(monkeypatch, strict, raising, tell):
    monkeypatch.delenv("DPL_STRICT", raising=False)
    if strict is not None:
        monkeypatch.setenv("DPL_STRICT", strict)
    if tell in raising:
        with pytest.raises(dpl.DplError, match=r"at .*test_warn.py:\d+: why"):
            tell("why", speaks=False)
    else:
        with pytest.warns(dpl.DplWarning, match="why") as given:
            tell("why")
            tell("why", speaks=False)
        assert len(given) == 1
