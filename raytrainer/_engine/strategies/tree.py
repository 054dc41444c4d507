"""The fixed binary tree along which `bitwise` adds a step's micro-batches. A subtree is a range of them."""

import torch


def whole_subtrees(share: range) -> list[range]:
    """Cover `share` with the fewest subtrees."""
    subtrees: list[range] = []
    for index in share:
        subtree = range(index, index + 1)
        while subtrees and are_siblings(subtrees[-1], subtree):
            subtree = range(subtrees.pop().start, subtree.stop)
        subtrees.append(subtree)
    return subtrees


def are_siblings(left: range, right: range) -> bool:
    return len(left) == len(right) and left.stop == right.start and left.start % (2 * len(left)) == 0


def merge(sums: dict[range, torch.Tensor], subtree: range) -> None:
    """Replace the sums within `subtree` by their total. A micro-batch that none of them covers counts as zero."""
    if subtree in sums or not any(known.start in subtree for known in sums):
        return
    halves = subtree[: len(subtree) // 2], subtree[len(subtree) // 2 :]
    for half in halves:
        merge(sums, half)
    total, *other = (sums.pop(half) for half in halves if half in sums)
    sums[subtree] = total.add_(*other) if other else total


def total_of(sums: dict[range, torch.Tensor]) -> torch.Tensor:
    """Use up `sums`. The caller must add 0.0, since a -0.0 survives only where no zeros were added."""
    merge(sums, root := range(1 << (max(known.stop for known in sums) - 1).bit_length()))
    return sums.pop(root)
