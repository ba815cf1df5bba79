"""This process's cores and memory."""

import ctypes
import gc
import os


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def release_memory() -> None:
    """Give back what finished work held. glibc would keep it, in pieces that the next job does not fit."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def keep_freed_memory() -> None:
    """By default glibc hands each large tensor back to the kernel, and faults it in again at the next step.

    That took 40% of a step on a CPU. The padding keeps the heaps of other threads too, which are 64 MB each.
    """
    trim_threshold, top_pad, most_mappings = -1, -2, -4
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for option, value in ((trim_threshold, -1), (top_pad, 128 << 20), (most_mappings, 0)):
            mallopt(option, value)
