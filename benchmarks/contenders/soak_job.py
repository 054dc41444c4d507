"""The job of the fully sharded soak. The digits job has no tensor that is large enough to be sharded."""

from typing import Any

import pyarrow as pa
import torch
from torch import nn

import raytrainer as rt


class Regression(rt.Task):
    def __init__(self, width: int = 384) -> None:
        super().__init__()
        blocks = [nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1)) for _ in range(4)]
        self.net = nn.Sequential(nn.Linear(1, width), *blocks, nn.Linear(width, 1))

    def compute_loss(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return (self.net(batch["x"][:, None])[:, 0] - batch["x"].sin()).square().mean()

    def configure_optimizers(self, total_steps: int) -> Any:
        return torch.optim.AdamW(self.parameters(), 1e-3)


def main(
    plan: rt.Plan = rt.Plan(batch_size=64, micro_batch_size=8, epochs=10),
    cluster: rt.Cluster = rt.Cluster(workers=4, optimize="fully_sharded"),
    run: rt.Run = rt.Run(),
) -> rt.Result:
    rows = pa.table({"x": torch.linspace(-3, 3, 1400).numpy()})
    return rt.fit(Regression, rows, rows.slice(0, 100), plan=plan, cluster=cluster, run=run)


if __name__ == "__main__":
    rt.launch(main)
