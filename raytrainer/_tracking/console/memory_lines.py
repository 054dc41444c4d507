"""The opening lines that say how much memory a worker needs."""

from raytrainer._core.memory_advice import in_units
from raytrainer._engine.memory.estimate import Needs, WorkerNeeds


def describe_needs(needs: WorkerNeeds) -> list[str]:
    """There is a second line if a worker with an accelerator also keeps tensors in host memory."""
    main, others = (needs.device, needs.host) if needs.device.total else (needs.host, needs.device)
    on_top = " and ".join(["Activations", *(f"{kind}'s state (size unknown)" for kind in needs.unknown)])
    lines = [f"memory for each worker: {_itemized(main)}. {on_top} come on top."]
    return [*lines, f"host memory for each worker: {_itemized(others)}"] if others.total else lines


def _itemized(needs: Needs) -> str:
    parts = {
        "weights": needs.weights,
        "gathered weights": needs.gathered,
        "gradients": needs.gradients,
        "optimizer state": needs.state,
    }
    listed = ", ".join(f"{name} {in_units(size)}" for name, size in parts.items() if size)
    return f"{in_units(needs.total)} ({listed})"
