"""Fine-tune a Hugging Face causal language model on your text, whole or with LoRA.

It needs the `lm` extra: pip install '.[lm]'
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F

import raytrainer as rt

try:
    import peft
    import transformers
except ModuleNotFoundError as missing:
    raise SystemExit(f"This job needs {missing.name}. In the clone, run: pip install '.[lm]'") from None

PADDING = -100


class LanguageModel(rt.Task):
    """A pretrained causal language model, trained to predict each next token."""

    def __init__(self, model: str, lr: float, lora_rank: int, activation_checkpointing: bool = False) -> None:
        super().__init__()
        self.lr = lr
        transformers.logging.disable_progress_bar()
        self.model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            model, dtype=torch.get_default_dtype()
        )
        if activation_checkpointing:
            self.model.activation_checkpointing_enable()
        if lora_rank:
            transposed = any(isinstance(each, transformers.Conv1D) for each in self.model.modules())
            lora = peft.LoraConfig(
                r=lora_rank, lora_alpha=2 * lora_rank, target_modules="all-linear", fan_in_fan_out=transposed
            )
            self.model = peft.get_peft_model(self.model, lora)

    def collate(self, columns: dict[str, np.ndarray]) -> torch.Tensor:
        rows = [torch.as_tensor(tokens, dtype=torch.long) for tokens in columns["tokens"]]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PADDING)

    def loss_weight(self, batch: torch.Tensor) -> torch.Tensor:
        return (batch[:, 1:] != PADDING).sum()  # Every token counts equally, however long its line is.

    def compute_loss(self, batch: torch.Tensor) -> torch.Tensor:
        inputs, targets = batch[:, :-1], batch[:, 1:]
        logits = self.model(inputs.clamp(min=0), attention_mask=inputs != PADDING, use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=PADDING)

    def configure_optimizers(self, total_steps: int) -> Any:
        optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], self.lr)
        return optimizer, transformers.get_linear_schedule_with_warmup(
            optimizer, total_steps // 20, total_steps
        )


def tokenize(lines: list[str], tokenizer: Any, max_tokens: int) -> pa.Table:
    """Tokenize the lines. A long line is split into rows that overlap by one token, so no target is lost."""
    rows = []
    for tokens in tokenizer(lines, verbose=False)["input_ids"]:
        tokens += [tokenizer.eos_token_id] if tokenizer.eos_token_id not in (None, *tokens[-1:]) else []
        rows += [tokens[at : at + max_tokens + 1] for at in range(0, len(tokens) - 1, max_tokens)]
    return pa.table({"tokens": pa.array(rows, pa.list_(pa.int32()))})


def read_lines(text: Path) -> list[str]:
    try:
        lines = [line for line in text.read_text("utf-8-sig").split("\n") if line.strip()]
    except (OSError, UnicodeError) as error:
        raise rt.DataError(f"Can't read {text}: {error}. Pass a UTF-8 text file.") from None
    if len(lines) < 2:
        raise rt.DataError(f"{text} has {len(lines)} lines of text. Put each example on a line of its own.")
    return lines


def main(
    text: Path,
    output: Path,
    model: str = "distilbert/distilgpt2",
    lora_rank: int = 0,
    lr: float | None = None,
    max_tokens: int = 256,
    plan: rt.Plan = rt.Plan(batch_size=16, micro_batch_size=4, epochs=1, clip_grad_norm=1.0),
    cluster: rt.Cluster = rt.Cluster(),
    run: rt.Run = rt.Run(validate_every=200),
    activation_checkpointing: bool = False,
) -> rt.Result:
    """Fine-tune on all but every twentieth line, and write the best weights for from_pretrained.

    Args:
        text: A text file with one example on each line.
        output: The folder for the model and its tokenizer. LoRA weights are merged in.
        model: A name on the Hugging Face Hub, or a folder that every worker reaches.
        lora_rank: The rank of the LoRA adapters, or 0 to train all weights.
        lr: The peak learning rate. Unset: 5e-5, or 5e-4 with LoRA.
        max_tokens: The longest input.
        activation_checkpointing: Compute each block again in the backward pass, which saves memory.
    """
    lines = read_lines(text)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        output.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise rt.ConfigError(f"Check --model and --output: {error}") from None
    max_tokens = min(max_tokens, tokenizer.model_max_length)
    valid = tokenize(lines[::20], tokenizer, max_tokens)
    train = tokenize([line for number, line in enumerate(lines) if number % 20], tokenizer, max_tokens)

    source = str(Path(model).resolve()) if Path(model).is_dir() else model
    task = partial(
        LanguageModel, source, lr or (5e-4 if lora_rank else 5e-5), lora_rank, activation_checkpointing
    )
    run = replace(run, params={"model": model, "lora_rank": lora_rank, **run.params})
    result = rt.fit(task, train, valid, plan=plan, cluster=cluster, run=run)

    tuned = rt.load(task, result.best_checkpoint).model
    (tuned.merge_and_unload() if lora_rank else tuned).save_pretrained(output)
    tokenizer.save_pretrained(output)
    print(f"The model is in {output}")
    return result


if __name__ == "__main__":
    rt.launch(main)
