import shutil

import pytest

from tests.conftest import spawn


@pytest.fixture(scope="session")
def first_demo(tmp_path_factory):
    """The whole demo, run once as a newcomer would: where it ran, and what it printed."""
    folder = tmp_path_factory.mktemp("newcomer")
    return folder, spawn("demo", cwd=folder)


@pytest.fixture
def demo_folder(first_demo, tmp_path):
    """A copy of what the demo left, as `gabctl-demo` in the test's own folder."""
    return shutil.copytree(first_demo[0] / "gabctl-demo", tmp_path / "gabctl-demo")
