"""The package as users install it, outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
# The environment already has the dependencies, and torch requires setuptools, so nothing is downloaded.
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def run_command(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    """A copy, since a build writes into its source tree."""
    directory = tmp_path / "source"
    for name in "moe_fused", "kernels":
        shutil.copytree(ROOT / name, directory / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, directory)
    return directory


def build_wheel(source):
    run_command(*PIP, "wheel", *OFFLINE, "--wheel-dir", source.parent, source)
    return next(source.parent.glob("*.whl"))


def create_git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in ["init"], ["add", "."], [*identity, "commit", "--message", "Copy"]:
        run_command("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("requirement", [build_wheel, create_git_url])
def test_an_installed_package_is_complete_runs_the_command_and_does_not_shadow_kernels(requirement, source):
    site = source.parent / "site"
    run_command(*PIP, "install", *OFFLINE, "--target", site, requirement(source))
    installed = {path.relative_to(site) for path in site.rglob("*.py")}
    expected = {path.relative_to(source) for path in (source / "moe_fused").rglob("*.py")}
    assert installed == expected | {"moe_fused" / path.relative_to(source) for path in source.glob("kernels/**/*.py")}

    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    outside = {"cwd": site, "env": environment}
    module_path = run_command(
        sys.executable, "-c", "import moe_fused.kernels.config as m; print(m.__file__)", **outside
    )
    assert Path(module_path.strip()).is_relative_to(site)
    find = "import importlib.util as u; print(u.find_spec('kernels') and u.find_spec('kernels.config'))"
    assert run_command(sys.executable, "-c", find, **outside).strip() == "None"
    assert "balance" in run_command(sys.executable, "-m", "moe_fused", **outside)
