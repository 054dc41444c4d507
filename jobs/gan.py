"""Draw 8x8 digits with a GAN: two optimizers, and a moving average of the generator."""

import copy
from functools import partial
from typing import Any

import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import nn

import raytrainer as rt

NOISE = 32
SHADES = " .:-=+*#%@"


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, 256),
        nn.LeakyReLU(0.2),
        nn.Linear(256, 256),
        nn.LeakyReLU(0.2),
        nn.Linear(256, outputs),
    )


def with_labels(values: torch.Tensor, digits: torch.Tensor) -> torch.Tensor:
    return torch.cat([values, F.one_hot(digits, 10).to(values)], 1)


class Gan(rt.Task):
    """A generator and a critic, both conditioned on the digit."""

    def __init__(self, lr: float, decay: float) -> None:
        super().__init__()
        self.lr, self.decay = lr, decay
        self.generator, self.critic = mlp(NOISE + 10, 64), mlp(64 + 10, 1)
        self.average = copy.deepcopy(self.generator).requires_grad_(False)

    def draw(self, generator: nn.Module, digits: torch.Tensor) -> torch.Tensor:
        return generator(with_labels(torch.randn(len(digits), NOISE, device=digits.device), digits)).sigmoid()

    def critic_loss(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        digits = batch["label"]
        fakes = self.draw(self.generator, digits).detach()
        return {
            "real": F.softplus(-self.critic(with_labels(batch["image"], digits))).mean(),
            "fake": F.softplus(self.critic(with_labels(fakes, digits))).mean(),
        }

    def generator_loss(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        digits = batch["label"]
        return F.softplus(-self.critic(with_labels(self.draw(self.generator, digits), digits))).mean()

    def run_step(self, step: Any) -> None:
        step.minimize(self.critic_loss, optimizers="critic", name="critic")
        if step.minimize(self.generator_loss, optimizers="generator", name="generator").applied:
            with step.full_parameters(), torch.no_grad():
                for mean, weight in zip(self.average.parameters(), self.generator.parameters(), strict=True):
                    mean.lerp_(weight, 1 - self.decay)

    def predict_step(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {"image": self.draw(self.average, batch["label"])}

    def configure_optimizers(self, total_steps: int) -> Any:
        models = {"generator": self.generator, "critic": self.critic}
        return {name: torch.optim.Adam(m.parameters(), self.lr, (0.5, 0.99)) for name, m in models.items()}


def load_digits() -> pa.Table:
    from sklearn import datasets

    images, labels = datasets.load_digits(return_X_y=True)
    return pa.table({"image": list(images / 16), "label": labels})


def main(
    lr: float = 1e-3,
    decay: float = 0.99,
    plan: rt.Plan = rt.Plan(batch_size=64, micro_batch_size=32, steps=3000),
    cluster: rt.Cluster = rt.Cluster(workers=2),
    run: rt.Run = rt.Run(log_every=50, checkpoint_every=1000),
) -> rt.Result:
    """Train a conditional GAN on scikit-learn's digits, and draw one of each.

    Args:
        lr: Both learning rates.
        decay: How much of the generator's average is kept at each step.
    """
    task = partial(Gan, lr, decay)
    result = rt.fit(task, load_digits(), plan=plan, cluster=cluster, run=run)
    images = rt.load(task, result.checkpoint).predict_step({"label": torch.arange(10)})["image"]
    for line in (images * (len(SHADES) - 1)).round().long().view(10, 8, 8).transpose(0, 1).tolist():
        print("".join(SHADES[shade] for digit in line for shade in digit))
    return result


if __name__ == "__main__":
    rt.launch(main)
