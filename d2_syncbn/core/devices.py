"""Telling GPUs apart."""

import torch

from .errors import InputError


def gpu_uuid(index: int) -> str:
    """The identity of a GPU. Its number is none: under srun, each task may call its own GPU 0."""
    properties = torch.cuda.get_device_properties(index)
    if hasattr(properties, "uuid"):
        return str(properties.uuid)
    uuids = torch.cuda._raw_device_uuid_nvml()  # torch 2.4 has to ask the driver's NVML
    if not uuids:
        raise InputError(
            "This torch cannot tell the GPUs apart, because NVML does not answer. Check that "
            "nvidia-smi works, or upgrade to torch 2.5 or newer."
        )
    return uuids[torch.cuda._get_nvml_device_index(index)]
