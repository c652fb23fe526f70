"""The fingerprint of live tensors on one core, and of a file: python -m benchmarks.fingerprint"""

import hashlib
import time
import timeit
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.common import SAMERUN, heading, measure, read_only, row, scratch
from samerun.torch import fingerprint

NBYTES = 1 << 29
TENSORS = 32


def speed(function):
    return NBYTES / min(timeit.repeat(function, timer=time.process_time, number=1, repeat=3)) / 1e9


def main():
    torch.set_num_threads(1)
    raw = torch.randint(256, (TENSORS, NBYTES // TENSORS), dtype=torch.uint8)
    heading("fingerprint")
    for dtype in (torch.float32, torch.bfloat16, torch.float8_e4m3fn):
        state = {f"layer{number}": part.view(dtype).view(2048, -1) for number, part in enumerate(raw)}
        figure = f"{speed(lambda state=state: fingerprint(state)):.1f} GB/s"
        row(f"live {str(dtype).removeprefix('torch.')} tensors, one core", figure, "2 GB/s or more")
    row("SHA-256 of the same bytes", f"{speed(lambda: hashlib.sha256(raw.numpy())):.1f} GB/s")
    with scratch() as folder:
        file = Path(folder, "model.safetensors")
        save_file(state, file)
        ours, floor = measure([*SAMERUN, "show", "--fingerprint", file]), measure(read_only(file))
        figure = f"{ours.seconds:.2f} s and {ours.megabytes:.0f} MB; only reading it, {floor.seconds:.2f} s"
        row(f"`show --fingerprint` of {NBYTES / 1e9:.2f} GB, whole process", figure)


if __name__ == "__main__":
    main()
