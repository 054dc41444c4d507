"""Distinguishes a failed GPU from a bug in the task. torch raises the same class of error for both."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from raytrainer._core.device import is_gpu
from raytrainer._core.errors import DeviceLostError, Error, PeerLostError

# Any other CUDA error, such as an assert or an illegal address, would recur on every GPU.
_HARDWARE_ERRORS = {
    46: "cudaErrorDevicesUnavailable",
    100: "cudaErrorNoDevice",
    214: "cudaErrorECCUncorrectable",
    220: "cudaErrorNvlinkUncorrectable",
    226: "cudaErrorContained",
    702: "cudaErrorLaunchTimeout",
    719: "cudaErrorLaunchFailure",
    802: "cudaErrorSystemNotReady",
    911: "cudaErrorExternalDevice",
    999: "cudaErrorUnknown",
}


@contextmanager
def diagnosing(device: torch.device, was_aborted: Callable[[], bool]) -> Iterator[None]:
    """Replace an error by its root cause. `was_aborted` tells whether this worker has aborted NCCL.

    An aborted collective leaves garbage in its output, so a later failure is not the task's fault. If the
    garbage has triggered a device-side assert, only a new process can use the GPU again.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, Error) or not is_gpu(device):
            raise
        sticky = sticky_error(device)
        if _is_hardware_error(cause := sticky or error):
            raise DeviceLostError.of(cause) from None
        if was_aborted():
            if sticky:
                raise DeviceLostError("A kernel failed on what an aborted collective left behind") from None
            raise PeerLostError(str(error)) from None
        if sticky and not isinstance(error, torch.AcceleratorError):
            raise sticky from error
        raise


def sticky_error(device: torch.device) -> torch.AcceleratorError | None:
    """Return the error that every further call on this GPU will raise, if any, without synchronizing.

    cuBLAS, Triton and NCCL report such an error in words of their own, which hide its cause.
    """
    try:
        torch.accelerator.current_stream(device).query()
    except torch.AcceleratorError as error:
        return error
    return None


def _is_hardware_error(error: Exception) -> bool:
    return (
        isinstance(error, torch.AcceleratorError) and getattr(error, "error_code", None) in _HARDWARE_ERRORS
    )
