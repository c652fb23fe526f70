"""State that no step uses, in many kinds of places, beside a large dataset. `lose` saves none of it."""

import json
import types
from collections import deque

import numpy as np
import tallies
import torch
from common import OUT, Net, load, on, save, seed

SCORES = (0.9, 0.7, 0.8, 0.85, 0.6, 0.5)


class Stopper:
    def __init__(self):
        self.wait = 0

    def check(self, is_better):
        self.wait = 0 if is_better else self.wait + 1


class Champion:
    def __init__(self, score):
        self.score = score


class Smoother:
    def add(self, score):
        self.level = 0.5 * getattr(self, "level", 0.0) + 0.5 * score


def train_step(step):
    total = model(torch.from_numpy(clips[step])).square().mean()
    optimizer.zero_grad()
    total.backward()
    optimizer.step()


def forward(step):
    seen = step  # hides the count in `main`
    train_step(seen)


def main():
    step, seen, champion, lowest, window = 0, 0, None, torch.tensor(9.0), deque(maxlen=2)
    hooks, smoother, visited = [Stopper().check], Smoother(), {"start"}
    zone = types.SimpleNamespace(inner=types.SimpleNamespace(sums=np.zeros(3)))
    last_score, epoch_sum = 0.0, 0
    if (OUT / "last.pt").exists():
        state = load(OUT / "last.pt")
        model.load_state_dict(state["model"])
        step = state["step"]
        if not on("lose"):
            seen, champion, lowest, window, hooks[0].__self__.wait, smoother.level = state.pop("idle")
            visited, zone.inner.sums, tallies.tokens, tallies.Meter.rounds, scores = state.pop("more")
            champion = Champion(champion)
            tallies.note.__defaults__[0].extend(scores)
        del state
    while step < 24:
        forward(step)
        step, seen, tallies.tokens, epoch_sum = step + 1, seen + 4, tallies.tokens + 7, epoch_sum + 3
        epoch_sum *= step % 6 > 0
        zone.inner.sums += step
        if step % 4 == 0:
            last_score = SCORES[step // 4 - 1]
            hooks[0](last_score < lowest)
            if last_score < lowest:
                champion, lowest = Champion(last_score), torch.tensor(last_score)
            window.append(last_score)
            smoother.add(last_score)
            visited = {f"after {step} and {len(tallies.note(last_score))}"}
            tallies.Meter.rounds += 1
            idle = {
                "idle": (seen, champion.score, lowest, window, hooks[0].__self__.wait, smoother.level),
                "more": (visited, zone.inner.sums, tallies.tokens, tallies.Meter.rounds, *tallies.note.__defaults__),
            }
            save({"model": model.state_dict(), "step": step, **({} if on("lose") else idle)}, OUT / "last.pt")
            del idle
            if on("status"):
                (OUT / "status.json").write_text(json.dumps({"seen": seen}))


seed(5)
clips = [np.random.rand(4, 6).astype("f4") for _ in range(150)]
rows = [{f"column{column}": [{"cell": row}] for column in range(64)} for row in range(20)]
model = Net(dropout=0, norm=False)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
main()
