import pytest

from tests.formats.samples import SAMPLES, write_samples
from tests.formats.support import DATA, TRUTHS, path_of


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    return write_samples(tmp_path_factory.mktemp("samples"))


@pytest.fixture(params=[*SAMPLES, *(case for case, path in TRUTHS.items() if path.parent == DATA)])
def each_format(request, samples):
    """The path of a healthy checkpoint, for every format and layout."""
    return samples.get(request.param) or path_of(request.param)
