import pytest

from tests.resume.warm import Warm


@pytest.fixture(scope="session")
def warm():
    server = Warm("safetensors.torch", "torch.distributed.checkpoint.state_dict", "torch.distributed.fsdp")
    yield server
    server.close()
