"""Rapt installs from a wheel or a git URL, and then works away from the checkout. Nothing here downloads."""

import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import rapt

CHECKOUT = Path(__file__).parents[2]
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
IMPORT_SECONDS = 0.3


def run(*command, cwd):
    # The caller's paths must not lead back to the checkout, nor a git hook's variables to its repository.
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    variables |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def needed_distributions(requirements, without):
    """All that the requirements pull in, as this environment has it."""
    found, seen, pending = {}, set(), [(Requirement(line), "") for line in requirements]
    while pending:
        requirement, extra = pending.pop()
        applies = requirement.marker is None or requirement.marker.evaluate({"extra": extra})
        if not applies or requirement.name in without or str(requirement) in seen:
            continue
        seen.add(str(requirement))
        distribution = found[requirement.name] = importlib.metadata.distribution(requirement.name)
        extras = ("", *requirement.extras)
        pending += [(Requirement(line), extra) for line in distribution.requires or () for extra in extras]
    return found.values()


class Environment:
    """A new virtual environment with links to Rapt's declared dependencies, and nothing else."""

    def __init__(self, root, without=()):
        venv.create(root, symlinks=True)
        self.root, self.python = root, root / "bin/python"
        site = Path(sysconfig.get_path("purelib", "venv", {"base": root}))
        links = {
            name: distribution.locate_file(name)
            for distribution in needed_distributions(PROJECT["dependencies"], without)
            for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
        }
        for name, target in links.items():
            (site / name).symlink_to(target)

    def install(self, target, resolve=False):
        """Never with dependencies: pip would replace a linked one in the environment that runs the tests."""
        pip = sys.executable, "-m", "pip", "--python", self.python, "install", "--no-index", "--no-build-isolation"
        if resolve:
            run(*pip, "--dry-run", target, cwd=self.root)
        run(*pip, "--no-deps", target, cwd=self.root)

    def evaluate(self, program):
        return run(self.python, "-c", program, cwd=self.root).stdout.strip()


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed: so whatever .gitignore hides is missing, as it would be for a user."""
    root = tmp_path_factory.mktemp("repository")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, root)
    shutil.copytree(CHECKOUT / "src/rapt", root / "src/rapt", ignore=shutil.ignore_patterns("__pycache__"))
    git = "git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Everything"]):
        run(*git, *command, cwd=root)
    return root


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run("git", "clone", repository, "clone", cwd=folder)
    run(sys.executable, "-m", "pip", "wheel", "--no-index", "--no-build-isolation", "--no-deps", "./clone", cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


def test_the_wheel_holds_the_whole_package_and_nothing_else(repository, wheel):
    source = repository / "src"
    files = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    assert "rapt/py.typed" in files
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == files


def test_the_wheel_describes_itself(wheel):
    assert wheel.name == f"rapt_attention-{rapt.__version__}-py3-none-any.whl"
    record = zipfile.Path(wheel, f"rapt_attention-{rapt.__version__}.dist-info/")
    metadata = importlib.metadata.PathDistribution(record).metadata
    assert metadata["License-Expression"] == "Apache-2.0" and (record / "licenses/LICENSE").exists()
    assert metadata["Description-Content-Type"] == "text/markdown"
    assert {"diffusers", "plot", "transformers"} <= set(metadata.get_all("Provides-Extra"))
    requirements = [Requirement(line) for line in metadata.get_all("Requires-Dist")]
    assert "triton" not in {requirement.name for requirement in requirements}
    # What the extras allow includes what the tests run with.
    assert [str(each) for each in requirements if importlib.metadata.version(each.name) not in each.specifier] == []


@pytest.mark.parametrize("triton", [True, False], ids=["with-triton", "without-triton"])
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installation_runs_the_demo(source, triton, request, tmp_path):
    if triton and importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton")
    environment = Environment(tmp_path, without=() if triton else ("triton",))
    if source == "wheel":
        target = request.getfixturevalue("wheel")
    else:
        target = f"git+{request.getfixturevalue('repository').as_uri()}"
    # This torch's own requirements name Triton, so pip can only check them where it is present.
    environment.install(target, resolve=triton)

    find = "from importlib.util import find_spec; print(find_spec('rapt').origin, bool(find_spec('triton')), sep='\\n')"
    origin, has_triton = environment.evaluate(find).splitlines()
    assert Path(origin).is_relative_to(tmp_path) and has_triton == str(triton)
    demo = run(tmp_path / "bin/rapt", "demo", cwd=tmp_path)
    assert "block-sparse" in demo.stdout and "All results are right." in demo.stdout
    assert "Warning" not in demo.stderr


def test_import_adds_little_to_torch(wheel, tmp_path):
    """In the importing thread's CPU time, which other processes hardly change, and at the best of three tries."""
    environment = Environment(tmp_path)
    environment.install(wheel)
    program = "import time, torch; start = time.thread_time(); import rapt; print(time.thread_time() - start)"
    tries = []
    while len(tries) < 3 and min(tries, default=IMPORT_SECONDS) >= IMPORT_SECONDS:
        tries.append(float(environment.evaluate(program)))
    assert min(tries) < IMPORT_SECONDS
