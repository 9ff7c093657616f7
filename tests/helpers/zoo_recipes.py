"""Recipes as a user would write them, and the plain loops that they are held against."""

import os
import signal
from pathlib import Path

import torch
import zoo
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler

BATCH, SAMPLES = 16, 96
STEPS = 4 * SAMPLES // BATCH


def points(count=SAMPLES):
    return zoo.points(count)


def mixup(x, y, share=0.7):
    """With a fixed share, so that a plain loop can do the same."""
    soft = F.one_hot(y, 4).float()
    return share * x + (1 - share) * x.roll(1, 0), share * soft + (1 - share) * soft.roll(1, 0)


def random_mixup(batch):
    x, y = batch
    share, order, soft = torch.rand((), device=x.device), torch.randperm(len(x)), F.one_hot(y, 4)
    return share * x + (1 - share) * x[order], share * soft + (1 - share) * soft[order]


def step(model, batch, weight=0.1):
    """It calls parts of the model, and its second term is a mean over only some samples."""
    x, y = batch
    fit, size = F.cross_entropy(model(x), y), model.head(x)[y > 0].square().mean()
    return {"loss": fit + weight * size, "fit": fit}


def weighted_step(model, batch):
    x, y = batch
    scores = model(x)
    fit = F.cross_entropy(scores, y, weight=torch.tensor([0.1, 1, 3, 9]).to(x.device))
    size = scores[y > 0].square().mean()
    loss = fit + 0.1 * size
    return {"loss": loss, "fit": fit, "size": size.item(), "both": (loss + 1).detach()}


def masked_figures(model, batch):
    """Its loss goes by the samples, and each further number by a mask."""
    x, y = batch
    scores, kept = model(x), y > 0
    hits = (scores.argmax(1) == y) & kept
    return {
        "loss": scores.square().mean(),
        "size": (scores.square().sum(1) * kept).sum() / kept.sum(),
        "fit": F.cross_entropy(scores, y, ignore_index=0),
        "share": (hits.sum() / kept.sum()).detach(),
        "cast": hits.sum().float() / kept.sum(),
        "percent": 100 * hits.sum() / kept.sum().clamp(min=1),
    }


def looped_figures(model, batch):
    """Its loss takes one sample at a time."""
    x, y = batch
    scores, kept = model(x), y > 0
    hits = (scores.argmax(1) == y) & kept
    loss = sum(row.square().mean() for row in scores) / len(x)
    return {"loss": loss, "share": hits.sum() / kept.sum()}


def eval_step(model, batch):
    x, y = batch
    scores = model(x)
    margin = scores.max(1).values.mean()
    return {"loss": F.cross_entropy(scores, y), "margin": margin, "preds": scores, "target": y}


def median_score(preds, target):
    """No mean of batches gives it."""
    return preds[torch.arange(len(target)), target].median()


def backwards(dataset):
    return range(len(dataset) - 1, -1, -2)


def by_rank(dataset):
    return torch.utils.data.DistributedSampler(dataset)


class Shuffler(torch.utils.data.RandomSampler):
    def __init__(self, data_source, seed):
        super().__init__(data_source, generator=torch.Generator().manual_seed(seed))


class PartsLater(torch.utils.data.SequentialSampler):
    """The ranks agree in the first epoch alone."""

    def set_epoch(self, epoch):
        self.shift = epoch * torch.distributed.get_rank()

    def __iter__(self):
        return ((index + self.shift) % len(self) for index in super().__iter__())


def scaled_collate(samples, factor):
    x, y = torch.utils.data.default_collate(samples)
    return factor * x, y


class Counting(torch.optim.Optimizer):
    """It keeps plain numbers in its state and in its groups, as many published ones do."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr, "k": 0})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["k"] += 1
            for weight in group["params"]:
                self.state[weight]["n"] = n = self.state[weight].get("n", 0) + 1
                weight.sub_(weight.grad, alpha=group["lr"] * (1 / n + 1 / group["k"]))


class Gan(nn.Module):
    """Its noise is the samples' second half, so that any number of ranks has the same."""

    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))
        self.critic = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))


def critic_step(model, batch):
    real, noise = batch[0].chunk(2, dim=1)
    fake = model.generator(noise).detach()
    return F.softplus(-model.critic(real)).mean() + F.softplus(model.critic(fake)).mean()


def generator_step(model, batch):
    return F.softplus(-model.critic(model.generator(batch[0][:, 8:]))).mean()


class Kill:
    """Ends every rank by SIGKILL, once, as soon as the checkpoint of step `after` is whole."""

    def __init__(self, after):
        self.after = after

    def on_step(self, run):
        mark = Path(run.folder, f"killed-{run.rank}")
        if run.step == self.after + 2 and not mark.exists():
            from support import wait_until

            mark.touch()
            wait_until(lambda: len([*run.folder.glob("killed-*")]) == run.world_size)
            wait_until(Path(run.folder, f"checkpoints/step-{self.after:09}").exists)
            os.kill(os.getpid(), signal.SIGKILL)


class HalveOnEvaluation:
    def __init__(self, stop_after):
        self.seen, self.stop_after = 0, stop_after

    def on_evaluation(self, run):
        self.seen += 1
        run.optimizer.param_groups[0]["lr"] /= 2
        run.log({"seen": self.seen, "epoch": run.epoch, "val": run.evaluation["loss"]})
        if self.seen == self.stop_after:
            run.stop()

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def batches(steps=STEPS):
    x, y = points()[0].tensors
    for number in range(steps):
        rows = slice(start := number * BATCH % SAMPLES, start + BATCH)
        yield x[rows], y[rows]


def plain_loop(make, transform=None, ema=None, loss=None):
    """`make` gives a model's optimizers and what follows each step. Gives losses and weights."""
    torch.manual_seed(0)
    model = zoo.Net()
    optimizers, after_step = make(model)
    average, losses = {name: t.clone() for name, t in model.state_dict().items()}, []
    for number, batch in enumerate(batches(), start=1):
        x, y = transform(*batch) if transform else batch
        model.zero_grad()
        value = loss(model, (x, y)) if loss else F.cross_entropy(model(x), y)
        value.backward()
        for optimizer in optimizers:
            optimizer.step()
        after_step(number)
        losses.append(value.item())
        for name, tensor in model.state_dict().items():
            average[name] = ema * average[name] + (1 - ema) * tensor if ema else tensor
    return losses, average


def adadelta():
    def make(model):
        optimizer = torch.optim.Adadelta(model.parameters(), lr=1.0, rho=0.8)
        scheduler = lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.7)
        return [optimizer], lambda done: done * BATCH % SAMPLES or scheduler.step()

    return plain_loop(make)


def one_cycle():
    def make(model):
        head = {"params": model.head.parameters(), "weight_decay": 0.2}
        optimizer = torch.optim.AdamW([head, {"params": model.blocks.parameters()}])
        scheduler = lr_scheduler.OneCycleLR(optimizer, [0.03, 0.01], total_steps=STEPS)
        return [optimizer], lambda done: scheduler.step()

    return plain_loop(make, mixup, ema=0.9)


class WideMuon(torch.optim.Optimizer):
    """The published algorithm in fp32. In bf16, the last bit of a gradient can tip a rounding."""

    def __init__(self, params, lr, **_):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for weight in (group := self.param_groups[0])["params"]:
            momentum = 0.95 * self.state[weight].get("m", 0) + weight.grad
            self.state[weight]["m"], x = momentum, weight.grad + 0.95 * momentum
            x = x / x.norm()
            for _ in range(5):
                x = 3.4445 * x - 4.775 * x @ x.T @ x + 2.0315 * x @ x.T @ x @ x.T @ x
            weight -= group["lr"] * (0.1 * weight + 0.2 * max(weight.shape) ** 0.5 * x)


def muon(kind=WideMuon):
    def make(model):
        matrices = [weight for weight in model.blocks.parameters() if weight.dim() == 2]
        rest = [w for w in model.parameters() if not any(w is each for each in matrices)]
        first = kind(matrices, lr=3e-3, adjust_lr_fn="match_rms_adamw")
        return [first, torch.optim.AdamW(rest, lr=3e-3, weight_decay=0.1)], lambda done: None

    return plain_loop(make)


def own_step():
    def make(model):
        return [Counting(model.parameters())], lambda done: None

    return plain_loop(make, loss=lambda model, batch: step(model, batch, 0.5)["loss"])


def gan():
    torch.manual_seed(0)
    model, losses = Gan(), []
    turns = (
        (critic_step, torch.optim.AdamW(model.critic.parameters(), 0.004)),
        (generator_step, torch.optim.AdamW(model.generator.parameters(), 0.001)),
    )
    for batch in batches():
        losses.append(0)
        for loss_of, optimizer in turns:
            optimizer.zero_grad()
            (loss := loss_of(model, batch)).backward()
            optimizer.step()
            losses[-1] += loss.item()
    return losses, model.state_dict()


NET = "model=custom model._target_=zoo.Net data._target_=zoo_recipes.points"
RECIPES = {
    adadelta: f"""{NET} optimizer=custom optimizer._target_=torch.optim.Adadelta optimizer.lr=1.0
        +optimizer.rho=0.8 scheduler._target_=torch.optim.lr_scheduler.StepLR
        +scheduler.step_size=1 +scheduler.gamma=0.7 scheduler.interval=epoch""",
    one_cycle: f"""{NET} optimizer.groups=[{{match:head.*,weight_decay:0.2}}]
        scheduler._target_=torch.optim.lr_scheduler.OneCycleLR +scheduler.max_lr=[0.03,0.01]
        train.batch_transform=zoo_recipes.mixup train.ema=0.9""",
    muon: f"{NET} optimizer=muon optimizer.lr=3e-3 optimizer.ns_precision=fp32",
    own_step: f"""{NET} train.step={{_target_:zoo_recipes.step,weight:0.5}}
        optimizer=custom optimizer._target_=zoo_recipes.Counting""",
    gan: "model=custom model._target_=zoo_recipes.Gan data._target_=zoo_recipes.points train.turns="
    "[{match:critic.*,step:zoo_recipes.critic_step,lr:0.004},"
    "{match:generator.*,step:zoo_recipes.generator_step}]",
}
IN_ORDER = f"dataloader.shuffle=false train.batch_size={BATCH} train.epochs=4".split()
KILLED = [
    *("train.checkpoint_every=5", "+callbacks.kill._target_=zoo_recipes.Kill"),
    "+callbacks.kill.after=10",
]
