"""Which device a rank runs on."""

import torch

from optplan.models.common.enums import Device
from optplan.models.common.errors import InvalidInput
from optplan.runtime.comm.ranks import Ranks


def choose_device(planned: Device, given: torch.device | str | None, ranks: Ranks) -> torch.device:
    usable = {"cpu": ranks.reaches("cpu"), "cuda": torch.cuda.is_available() and ranks.reaches("cuda")}
    device = torch.device(given or ("cuda" if usable["cuda"] and planned is Device.CUDA else "cpu"))
    if not usable.get(device.type):
        raise InvalidInput(f"cannot run on {device}: the runtime needs the CPU with gloo, or a CUDA GPU with NCCL")
    if device.type == "cpu":
        return torch.device("cpu")
    if device.index not in (None, torch.cuda.current_device()):
        raise InvalidInput(f"FBGEMM and NCCL use the current GPU; call torch.cuda.set_device({device.index}) first")
    return torch.device("cuda", torch.cuda.current_device())
