"""Telling that memory has run out, and giving back what is no longer used."""

import ctypes
import platform

import torch

_EXHAUSTED = "can't allocate memory", "std::bad_alloc", "error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED"


def out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(words in str(error) for words in _EXHAUSTED)


def release_heap() -> None:
    """glibc keeps freed tensors' pages, and tensors of ever-changing sizes leave it more and more of them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
