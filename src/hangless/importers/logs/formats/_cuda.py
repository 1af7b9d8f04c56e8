"""CUDA's errors, as torch and NCCL pass them on.

Sources: the texts of `cudaGetErrorString` in CUDA 11.8 and 13; c10/cuda/CUDAException.cpp and
CUDACachingAllocator.cpp; aten/src/ATen/cuda/Exceptions.h; the CUDACHECK macros of NCCL 2.14 to 2.32.
"""

from __future__ import annotations

import re

from hangless.diagnosis._gpu_errors import Trouble
from hangless.importers.logs._events import Event, Meaning, Role, Topic, Weight
from hangless.importers.logs._facts import LogFacts
from hangless.importers.logs._message import Message
from hangless.importers.logs.formats._family import Family
from hangless.importers.logs.formats._kernel import DRAIN_THE_HOST
from hangless.importers.logs.formats._raised import report_exception
from hangless.record._verdict import Area, Cause

FAMILY = Family()


def _fault(area: Area | None, advice: str, weight: Weight = Weight.STRONG) -> Meaning:
    return Meaning(
        Role.FAULT, Cause.RAISED, area, advice, weight, Topic.GPU, area in (Area.HARDWARE, Area.SETUP)
    )


_OUT_OF_MEMORY = Meaning(Role.FAULT, Cause.RAISED, Area.CODE, Trouble.OUT_OF_MEMORY.value)
_BAD_KERNEL = _fault(Area.CODE, Trouble.KERNEL.value)
_BAD_MEMORY = _fault(Area.HARDWARE, DRAIN_THE_HOST, Weight.PROOF)
# A GPU gets these also when the process or the GPU at the other end of a link goes away.
_BAD_LINK = _fault(Area.HARDWARE, Trouble.LINK.value, Weight.WEAK)
_BAD_INSTALLATION = _fault(
    Area.SETUP,
    "Check with nvidia-smi that the host's driver works, and that it and the GPU suit this build of torch.",
)
_WRONG_DEVICE = _fault(
    Area.SETUP, "Start no more ranks on a host than it has free GPUs, and choose the device by LOCAL_RANK."
)
_UNSPECIFIC = _fault(None, Trouble.UNSPECIFIC.value, Weight.WEAK)
_ABSURD_SIZE = Meaning(
    Role.UNCLEAR,
    advice="Such a size is garbage, as from a collective of objects that failed or that the ranks "
    "disagreed on.",
)
# The first entry that occurs in an error's text gives its meaning.
_MEANINGS = {
    "ECC error": _BAD_MEMORY,
    "out of memory|ALLOC_FAILED": _OUT_OF_MEMORY,
    "NVLink error|peer GPU memory": _BAD_LINK,
    "illegal (memory|instruction)|device-side assert|misaligned address|invalid configuration": _BAD_KERNEL,
    "invalid device ordinal|busy or unavailable": _WRONG_DEVICE,
    "no kernel image|driver version|no CUDA-capable|not yet initialized": _BAD_INSTALLATION,
    "unsupported (display driver|toolchain)|forward compatibility": _BAD_INSTALLATION,
}


def _meaning_of(text: str) -> Meaning:
    return next((meaning for words, meaning in _MEANINGS.items() if re.search(words, text)), _UNSPECIFIC)


@FAMILY.reads(r"CUDA (?:driver )?error(?: during \w+ event query)?: ", "CUDA")
@FAMILY.reads(r"cuDNN error: ")
def _cuda_error(facts: LogFacts, message: Message) -> None:
    text = message.rest.strip()[:120]
    library = message.found[0].split()[0]
    if "driver shutting down" not in text:  # The process was already on its way out.
        report_exception(facts, message, _meaning_of(text), f"had a {library} error: {text}")


@FAMILY.reads(r"Cuda failure (?:\d{1,4} )?'(?P<text>[^'\r\n]{1,120})'")
def _cuda_error_in_nccl(facts: LogFacts, message: Message) -> None:
    text = " ".join(message.found["text"].split())
    if "NCCL INFO" not in message.prefix and "shutting down" not in text:  # At that level, NCCL goes on.
        what = f"had a CUDA error in NCCL: {text}"
        is_warning = "NCCL WARN" in message.prefix
        facts.add(Event(_meaning_of(text), message.process, what, message.place, may_be_caught=is_warning))


@FAMILY.reads(r"out of memory\. (?:Tried|Allocation)", "memory.")
def _out_of_memory(facts: LogFacts, message: Message) -> None:
    if "1EB" in message.rest:
        report_exception(facts, message, _ABSURD_SIZE, "tried to allocate more than an exabyte on its GPU")
    else:
        report_exception(facts, message, _OUT_OF_MEMORY, "ran out of memory on its GPU")


@FAMILY.reads(r"No CUDA GPUs are available", "GPUs")
@FAMILY.reads(r"Found no NVIDIA driver", "NVIDIA")
@FAMILY.reads(r"NVIDIA driver on your system is too old")
@FAMILY.reads(r"Unexpected error from cudaGetDeviceCount", "cudaGetDeviceCount")
def _no_usable_gpu(facts: LogFacts, message: Message) -> None:
    reason = re.search(r"Error \d+: [^.]{1,100}", message.rest)
    what = f"could not start CUDA: {reason[0] if reason else ' '.join(message.found[0].split())}"
    report_exception(facts, message, _BAD_INSTALLATION, what)
