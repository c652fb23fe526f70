"""A critic that steps three times for each step of its maker. Validation has gradients on, and the average is flat."""

import json

import torch
from common import OUT, Net, examples, load, on, random_state, restore_random_state, save, seed
from torch.nn.utils import parameters_to_vector

seed(4)
real = examples(8)[1].repeat(1, 3)
maker, critic = Net(norm=False), Net(norm=False)
optimizers = [torch.optim.Adam(net.parameters(), 0.01) for net in (critic, maker)]
average = parameters_to_vector(maker.parameters()).detach()
done, penalty, tokens = 0, 0.0, 0


def validate():
    critic.eval()
    critic(real)
    critic.train()


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def fake():
    return maker(torch.randn(8, 6)).repeat(1, 3)


if found := sorted(OUT.glob("*.pt")):
    state = load(found[-1])
    maker.load_state_dict(state["maker"])
    critic.load_state_dict(state["critic"])
    for optimizer, saved in zip(optimizers[: 1 if on("lose-second") else 2], state["optimizers"], strict=False):
        optimizer.load_state_dict(saved)
    done, penalty, average = state["done"], state.get("penalty", penalty), state.get("average", average)
    tokens = 0 if on("lose-tokens") else state["tokens"]
    validate()
    maker.train(not on("left-evaluating"))
    restore_random_state(state["rng"])
begun = done

while done < 6:
    for _ in range(3):
        scores = critic(fake().detach()), critic(real)
        update(optimizers[0], (scores[0] + 1).square().mean() + (1 + penalty) * (scores[1] - 1).square().mean())
    update(optimizers[1], (critic(fake()) - 1).square().mean())
    average.lerp_(parameters_to_vector(maker.parameters()).detach(), 0.1)
    done, penalty, tokens = done + 1, penalty + 0.1, tokens + 32
    if done % 2 == 0:
        validate()
        state = {"maker": maker.state_dict(), "critic": critic.state_dict(), "rng": random_state(), "done": done}
        state |= {"optimizers": [optimizer.state_dict() for optimizer in optimizers], "args": {"again": on("again")}}
        state["tokens"], extras = tokens, {"average": average, "penalty": penalty}
        state |= {name: value for name, value in extras.items() if not on(f"lose-{name}")}
        save(state, OUT / f"{done}-seed4.pt")
        (OUT / "so-far.json").write_text(json.dumps({"saves": (done - begun) // 2}))
