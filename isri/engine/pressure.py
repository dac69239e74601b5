"""Telling that memory has run out, and giving back what is no longer used."""

import ctypes
import platform

import torch


def out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def release_heap() -> None:
    """glibc keeps freed tensors' pages, and tensors of ever-changing sizes leave it more and more of them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
