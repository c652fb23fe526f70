"""Two pretend GPUs. Only torch's native calls are replaced, so its own lazy start-up and `torch.cuda.random` run."""

import torch
import torch._dynamo  # imported later, it would look for more of CUDA than is pretended here


def install(patch=setattr, *, current=0):
    """Returns the GPUs' generators, which torch sees once CUDA starts. Nothing can be computed on these GPUs."""
    cuda, generators = torch.cuda, (torch.Generator(), torch.Generator())
    patch(cuda, "default_generators", ())
    patch(cuda, "_initialized", False)
    patch(cuda, "_cudart", object())
    patch(cuda, "_queued_calls", [])
    patch(cuda, "_cached_device_count", len(generators))
    patch(cuda, "_lazy_seed_tracker", type(cuda._lazy_seed_tracker)())
    patch(cuda, "is_current_stream_capturing", lambda: False)
    patch(cuda, "get_device_name", lambda: "stand-in")
    patch(torch._C, "_cuda_getDeviceCount", lambda: len(generators))
    patch(torch._C, "_cuda_getDevice", lambda: current)
    patch(torch._C, "_cuda_init", lambda: setattr(cuda, "default_generators", generators))
    return generators
