"""Computes the sizing table of docs/large-models.md. It allocates and measures nothing."""

import torch
from report import Report
from transformers import LlamaConfig, LlamaForCausalLM

import raytrainer as rt
from raytrainer._engine.memory.estimate import MemoryEstimate
from raytrainer._engine.optim.named import read_optimizers

FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
MODELS = {
    "1B": ((2048, 8192, 16, 32, 8), {"vocab_size": 128_256, "tie_word_embeddings": True}),
    "7B": ((4096, 11_008, 32, 32, 32), {"vocab_size": 32_000}),
    "70B": ((8192, 28_672, 80, 64, 8), {"vocab_size": 32_000}),
}
MODES = {
    "Sharded": ("sharded", False),
    "Fully sharded": ("fully_sharded", False),
    "And offloaded": ("fully_sharded", True),
}


def main() -> None:
    rows, meta = {}, torch.device("meta")
    for name, (sizes, rest) in MODELS.items():
        with meta:
            task = rt.Task()
            task.model = LlamaForCausalLM(LlamaConfig(**dict(zip(FIELDS, sizes, strict=True)), **rest))
        optimizers = read_optimizers(torch.optim.AdamW(task.parameters()))
        estimates = {
            title: MemoryEstimate(task, optimizers, meta, optimize=optimize, offload=offload)
            for title, (optimize, offload) in MODES.items()
        }
        for workers in (8, 64):
            rows[f"{name} on {workers} workers"] = {
                title: each.most_loaded(workers).device.total / 2**30 for title, each in estimates.items()
            }
    Report("sizing").table("GiB on each GPU", rows)


if __name__ == "__main__":
    rt.launch(main)
