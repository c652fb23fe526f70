"""`job.py DEVICE OUT [SWITCH...]`: attention, an LSTM and dropout, trained with checkpoints on a real device."""

import sys
from pathlib import Path

import torch
from torch import nn

from samerun.torch import get_rng_state, set_rng_state

device, out, *switches = sys.argv[1:]
checkpoint = Path(out) / "last.pt"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
        self.lstm = nn.LSTM(32, 32, batch_first=True)

    def forward(self, x):
        return self.lstm(self.attention(x))[0]


def train(x):
    optimizer.zero_grad()
    y = model(x)
    if "unseeded" in switches:
        y = y + torch.randn(y.shape, generator=unseeded, device=device)  # the unseeded line
    y.square().mean().backward()
    optimizer.step()


def replay_as_graph(x):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train(x)
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        train(x)
    graph.replay()


torch.manual_seed(0)
unseeded = torch.Generator(device)
if "unseeded" in switches:
    unseeded.seed()
model = (nn.Linear(32, 32) if "graph" in switches else Net()).to(device)
optimizer = torch.optim.AdamW(model.parameters(), capturable="graph" in switches)
loader = torch.utils.data.DataLoader(torch.randn(8, 5, 32), batch_size=4, num_workers=1)
first_epoch = 0
if checkpoint.exists():
    saved = torch.load(checkpoint, map_location="cpu")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first_epoch = saved["epoch"]
    if "lose-rng" not in switches:
        set_rng_state(saved["rng"])

if "graph" in switches:
    replay_as_graph(torch.ones(4, 32, device=device))
    sys.exit()

for epoch in range(first_epoch, 3):
    for batch in loader:
        train(batch.to(device))
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "rng": get_rng_state()}
    torch.save(state | {"epoch": epoch + 1}, checkpoint.with_suffix(".tmp"))
    checkpoint.with_suffix(".tmp").replace(checkpoint)
