"""Tells a script what is wrong with it, or what is slow.

| Call       | For                                      | Default | --no-strict | --strict |
|------------|------------------------------------------|---------|-------------|----------|
| `refuse()` | a wrong result that the script may mean  | error   | warning     | error    |
| `warn()`   | what is slow, wasteful or a fall-back    | warning | warning     | error    |

What no script can mean is raised directly, and no option changes that.

Every rank that has the evidence makes the call, so that all of them raise, and `speaks` is true on
the one that gives the warning. The caller sees to it that this happens once. Neither is for use
inside an operation's `run`, where an error would break the group.
"""

import os
import warnings

from dpl.comm.engine.call_site import call_site
from dpl.errors import DplError, DplWarning
from dpl_launcher.runtime import env_vars


def refuse(message: str, speaks: bool = True, site: str | None = None) -> None:
    """Raises DplError at the user's line. Under --no-strict it warns, and returns."""
    is_given = bool(os.environ.get(env_vars.STRICT, "").strip())
    _tell(message, speaks, site, raises=not is_given or _is_strict())


def warn(message: str, speaks: bool = True, site: str | None = None) -> None:
    """Gives a DplWarning at the user's line. Under --strict it raises DplError."""
    _tell(message, speaks, site, raises=_is_strict())


def _is_strict() -> bool:
    return env_vars.is_on(os.environ, env_vars.STRICT)


def _tell(message: str, speaks: bool, site: str | None, raises: bool) -> None:
    site = site or call_site()
    if raises:
        raise DplError(f"at {site}: {message}")
    if speaks:
        path, _, line = site.rpartition(":")
        warnings.warn_explicit(message, DplWarning, path or site, int(line) if path else 0)
