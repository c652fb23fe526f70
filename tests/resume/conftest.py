import pytest

from tests.resume.warm import Warm
from tests.roundtrip.leaks import no_leaks  # noqa: F401


@pytest.fixture(scope="session")
def warm():
    server = Warm("safetensors.torch", "torch.distributed.checkpoint.state_dict", "torch.distributed.fsdp")
    yield server
    server.close()
