import os
import pickle
import shutil

import pytest
from filelock import FileLock

from tests.conftest import spawn


@pytest.fixture(scope="session")
def first_demo(tmp_path_factory):
    """The whole demo, run once as a newcomer would: where it ran, and what it printed."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "newcomer"  # pytest's workers share it
    printed = folder.with_suffix(".pickle")
    with FileLock(folder.with_suffix(".lock")):
        if not printed.exists():
            folder.mkdir(exist_ok=True)
            printed.write_bytes(pickle.dumps(spawn("demo", cwd=folder)))
    return folder, pickle.loads(printed.read_bytes())


@pytest.fixture
def demo_folder(first_demo, tmp_path):
    """A copy of what the demo left, as `gabctl-demo` in the test's own folder."""
    return shutil.copytree(first_demo[0] / "gabctl-demo", tmp_path / "gabctl-demo")
