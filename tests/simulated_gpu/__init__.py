"""A simulated GPU, on which the real engine runs the lines that it would run on CUDA.

It computes with the CPU's kernels, and keeps CUDA's and NCCL's rules. It says nothing about speed, about CUDA's own
kernels or about the real NCCL. Importing this package changes torch for the whole process, and from then on
`Cluster(device="cuda")` means the simulated device.
"""

import os

import torch
import torch._dynamo  # It inspects functions that are replaced below.

from raytrainer._core import device
from simulated_gpu import hooks, kernels, memory, moves, nccl, runtime

torch.set_num_threads(1)  # the device's autograd thread keeps its first count, and sums depend on it
runtime.install()
kernels.install()
hooks.install()
moves.install()
torch.UntypedStorage.clone = memory.clone_storage
torch.distributed.ProcessGroupNCCL = nccl.ProcessGroupNCCL
device.GPU_TYPE = runtime.TYPE
os.environ["USE_HUB_KERNELS"] = "0"  # transformers would look for kernels for this device, and raise
