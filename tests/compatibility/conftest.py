import pytest

from tests.support.release import check_out_release


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The folder that holds the release's files."""
    return check_out_release(tmp_path_factory.mktemp("release"))
