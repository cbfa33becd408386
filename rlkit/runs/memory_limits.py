"""Measures the memory available to this process, and checks an estimate against it."""

import contextlib
import ctypes
import dataclasses
import decimal
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import jax
import psutil

from rlkit.errors import ConfigError

__all__ = ["Allocation", "MemoryLimit", "check_available_memory", "get_available_memory"]

type Location = Literal["host", "device", "workers"]

_OVERRIDE_VARIABLE = "RLKIT_AVAILABLE_MEMORY_GB"
_PROCESS_DIRECTORY = Path("/proc/self")
# For each file system type: the limit's file, the usage's file, and the prefix in memory.stat.
_CGROUP_FILES = {
    "cgroup2": ("memory.max", "memory.current", ""),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_RUNTIME_BYTES = 300 * 10**6  # What the compiler and the checkpoint writer add after start-up.
# Threads' stacks are mapped but barely touched, so only resource limits count them.
_THREAD_STACK_BYTES = (100 + 25 * min(os.cpu_count() or 1, 16)) * 10**6
_MAX_LISTED_SIZE_RATIO = 20  # An error omits allocations this many times smaller than the largest.
_M_ARENA_MAX = -8  # glibc's parameter of mallopt.


@dataclasses.dataclass(frozen=True)
class Allocation:
    """One term of a memory estimate, for `check_available_memory`.

    Attributes:
        name: What uses the memory, such as "the replay buffer".
        size_bytes: Its peak size.
        flags: The values that determine the size, by field name. An error message lists them.
        location: ``"host"`` for this process's main memory, ``"device"`` for JAX's devices, or
            ``"workers"`` for other processes on this machine. On the CPU, device memory is main
            memory.

    Examples:
        >>> from rlkit.experiment import Allocation
        >>> print(Allocation("the replay buffer", 7 * 10**9, {"buffer_size": 1_000_000}))
        7.00 GB for the replay buffer (--buffer-size 1000000)
    """

    name: str
    size_bytes: int
    flags: Mapping[str, object]
    location: Location = "host"

    def __str__(self) -> str:
        flags = ", ".join(_format_flag(name, value) for name, value in self.flags.items())
        description = f"{_format_size(self.size_bytes)} for {self.name}"
        return f"{description} ({flags})" if flags else description


class MemoryLimit(NamedTuple):
    """The memory that can still be allocated under one limit.

    Attributes:
        size_bytes: The available bytes.
        source: A phrase that names the limit, such as ``"under ulimit -v"``.
    """

    size_bytes: int
    source: str


def get_available_memory() -> MemoryLimit:
    """Measure the main memory that this process can still allocate.

    The environment variable ``RLKIT_AVAILABLE_MEMORY_GB`` overrides the limits of the machine and
    of its cgroups.

    Returns:
        The lowest of the machine's available memory, the cgroup limits and the ``ulimit`` limits.

    Examples:
        >>> from rlkit.experiment import get_available_memory
        >>> get_available_memory().size_bytes > 0
        True
    """
    return min([_get_shared_limit(), *_get_resource_limits()])


def check_available_memory(allocations: Iterable[Allocation], *, device_count: int = 1) -> None:
    """Check a memory estimate before allocating, so that an oversized config fails at start-up.

    Args:
        allocations: The estimate. An allowance for compilation and checkpoints is added to it.
        device_count: The number of this host's accelerators that share the device allocations.

    Raises:
        ConfigError: The total exceeds a limit. The message names the largest allocations and their
            flags.

    Examples:
        >>> from rlkit.experiment import Allocation, check_available_memory
        >>> check_available_memory([Allocation("a table", 10**6, {"rows": 1000})])
        >>> check_available_memory([Allocation("a table", 10**15, {"rows": 10**12})])
        Traceback (most recent call last):
        rlkit.errors.ConfigError: these settings need about 1,000,000.30 GB of memory, ...
    """
    allocations = list(allocations)
    if not allocations:
        return
    device_limit = _get_device_limit(device_count)
    if device_limit is not None:
        on_device = [allocation for allocation in allocations if allocation.location == "device"]
        _check_limit(on_device, device_limit)
        allocations = [allocation for allocation in allocations if allocation.location != "device"]
    allocations.append(Allocation("compilation and checkpoints", _RUNTIME_BYTES, {}))

    in_process = [allocation for allocation in allocations if allocation.location != "workers"]
    checks = [(_get_shared_limit(), allocations)]
    checks += [(limit, in_process) for limit in _get_resource_limits()]
    checks.sort(key=lambda check: check[0])  # Report the lowest limit that is exceeded.
    for limit, limited_allocations in checks:
        _check_limit(limited_allocations, limit)


def limit_malloc_arenas() -> None:
    """Under `ulimit -v`, keep glibc from reserving 64 MiB of address space for each thread.

    With XLA's threads, those reservations would exhaust a limit of 2 GiB in the smallest run.
    """
    if sys.platform != "linux" or "MALLOC_ARENA_MAX" in os.environ:
        return
    if psutil.Process().rlimit(psutil.RLIMIT_AS)[0] != psutil.RLIM_INFINITY:
        with contextlib.suppress(AttributeError):  # Other C libraries have no mallopt.
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def _check_limit(allocations: Sequence[Allocation], limit: MemoryLimit) -> None:
    total_bytes = sum(allocation.size_bytes for allocation in allocations)
    if total_bytes <= limit.size_bytes:
        return
    ordered = sorted(allocations, key=lambda allocation: allocation.size_bytes, reverse=True)
    largest = [
        allocation
        for allocation in ordered
        if _MAX_LISTED_SIZE_RATIO * allocation.size_bytes >= ordered[0].size_bytes
    ]
    raise ConfigError(
        f"these settings need about {_format_size(total_bytes)} of memory, and "
        f"{_format_size(limit.size_bytes)} is available {limit.source}: "
        f"{'; '.join(map(str, largest))}. Lower a flag named there, or provide more memory"
    )


def _get_device_limit(device_count: int) -> MemoryLimit | None:
    """Return the free memory of `device_count` accelerators, or None on the CPU."""
    stats = jax.local_devices()[0].memory_stats() or {}
    if "bytes_limit" not in stats:
        return None
    free_bytes = stats["bytes_limit"] - stats["bytes_in_use"]
    return MemoryLimit(device_count * free_bytes, "on the accelerator")


def _get_shared_limit() -> MemoryLimit:
    """Return the limit that this process shares with its workers."""
    if override := os.environ.get(_OVERRIDE_VARIABLE):
        try:
            return MemoryLimit(int(float(override) * 1e9), f"according to {_OVERRIDE_VARIABLE}")
        except (ValueError, OverflowError):
            raise ConfigError(f"{_OVERRIDE_VARIABLE} must be a number, got {override!r}") from None
    machine_limit = MemoryLimit(psutil.virtual_memory().available, "on this machine")
    return min([machine_limit, *_get_cgroup_limits()])


def _get_resource_limits() -> Iterator[MemoryLimit]:
    if sys.platform != "linux":
        return
    process = psutil.Process()
    usage = process.memory_info()
    resources = [
        (psutil.RLIMIT_AS, usage.vms, "under ulimit -v"),
        (psutil.RLIMIT_DATA, usage.data, "under ulimit -d"),
    ]
    for resource, used_bytes, source in resources:
        soft_limit, _ = process.rlimit(resource)
        if soft_limit != psutil.RLIM_INFINITY:
            yield MemoryLimit(max(soft_limit - used_bytes - _THREAD_STACK_BYTES, 0), source)


def _get_cgroup_limits() -> Iterator[MemoryLimit]:
    for directory, file_system in _find_cgroups():
        limit_file, usage_file, prefix = _CGROUP_FILES[file_system]
        # A cgroup without a limit has no such file, or "max" in it.
        with contextlib.suppress(OSError, ValueError):
            free_bytes = int((directory / limit_file).read_text())
            with contextlib.suppress(OSError):
                free_bytes -= int((directory / usage_file).read_text())
                stat_lines = (directory / "memory.stat").read_text().splitlines()
                stats = dict(line.split() for line in stat_lines)
                for name in ("active_file", "inactive_file"):  # The page cache is reclaimable.
                    free_bytes += int(stats.get(prefix + name, 0))
            yield MemoryLimit(max(free_bytes, 0), f"in the cgroup {directory}")


def _find_cgroups() -> Iterator[tuple[Path, str]]:
    """Yield the directory and file system type of this process's cgroups and their ancestors."""
    try:
        memberships = (_PROCESS_DIRECTORY / "cgroup").read_text().splitlines()
        mounts = (_PROCESS_DIRECTORY / "mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return
    paths = {}
    for membership in memberships:
        _, controllers, cgroup_path = membership.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(cgroup_path)
    for mount in mounts:
        mount_fields, _, source_fields = mount.partition(" - ")
        file_system = source_fields.partition(" ")[0]
        if file_system not in paths:
            continue
        root, mount_point = mount_fields.split()[3:5]
        path = paths[file_system]
        relative_path = path.relative_to(root) if path.is_relative_to(root) else Path()
        for ancestor in (relative_path, *relative_path.parents):
            yield mount_point / ancestor, file_system


def _format_size(size_bytes: int) -> str:
    gigabytes = decimal.Decimal(size_bytes) / 10**9  # A product of flags can overflow a float.
    return f"{gigabytes:,.2f} GB" if gigabytes < 10**9 else f"{gigabytes:.2e} GB"


def _format_flag(name: str, value: object) -> str:
    values = value if isinstance(value, tuple | list) else [value]
    return " ".join([f"--{name.replace('_', '-')}", *map(str, values)])
