"""Things that a probe could trip over. It prints a digest of the final state."""

import hashlib
import warnings

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

warnings.simplefilter("error")
torch.manual_seed(0)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.lazy, self.dropout = nn.Embedding(5, 4, sparse=True), nn.LazyLinear(4), nn.Dropout()
        self.phase, self.nothing = nn.Parameter(torch.ones(4, dtype=torch.cfloat)), nn.Parameter(torch.ones(0))

    def forward(self, ids, *, options):
        hidden = checkpoint(lambda x: self.dropout(self.lazy(x)), self.table(ids), use_reentrant=False)
        return {"out": hidden * self.phase.abs(), "options": options}


class Hostile:
    def __getattr__(self, name):
        raise AssertionError("the probe ran the user's code")


model, never_run, hostile, on_meta = Odd(), nn.LazyLinear(2), Hostile(), nn.Linear(2, 2, device="meta")
model.lazy(torch.ones(1, 4))
line = nn.Linear(4, 1)
optimizer, search = torch.optim.SGD(model.parameters(), 0.1), torch.optim.LBFGS(line.parameters(), max_iter=3)


def closure():
    search.zero_grad()
    loss = (torch.vmap(line)(torch.eye(4)) - 1).square().sum()
    loss.backward()
    return loss


def refuse():
    raise MemoryError


for step in range(4):
    optimizer.zero_grad()
    model(torch.randint(5, (3,)), options=[None, "text"])["out"].square().sum().backward()
    if step == 1:
        try:
            search.step(refuse)
        except MemoryError:
            print("skipped a step")
    optimizer.step()
    search.step(closure)

final = [weight.tolist() for weight in (*model.parameters(), *line.parameters(), torch.rand(1))]
print(hashlib.sha256(repr(final).encode()).hexdigest())
