"""CUDA graph capture. Its ops are only listed, not run, and a synchronisation during it aborts the job."""

import torch

UNSEEN_UPDATES = "the optimizer's step is replayed from a CUDA graph, where its updates cannot be seen"


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
