"""Errors that stop the command with a one-line message and exit status 2."""

import importlib.util


class UsageError(Exception):
    """A file, a model or an option that the command cannot use."""


def get_first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def require_extra(option: str, extra: str, *packages: str) -> None:
    if missing := [package for package in packages if not is_installed(package)]:
        raise UsageError(f'{option} needs {" and ".join(missing)}: from the clone, run pip install ".[{extra}]"')
