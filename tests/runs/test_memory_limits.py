import types

import psutil
import pytest

from rlkit.errors import ConfigError
from rlkit.runs import memory_limits
from rlkit.runs.memory_limits import Allocation, check_available_memory, get_available_memory

GB = 10**9


@pytest.fixture
def write_file(tmp_path, monkeypatch):
    """Write into a temporary /proc/self and /sys/fs/cgroup, on a machine with 20 GB available."""
    monkeypatch.setattr(memory_limits, "_PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=20 * GB))
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (-1, -1), raising=False)

    def write_file(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")

    return write_file


def test_cgroup_v2_limit_of_a_parent_counts_usage_but_not_page_cache(write_file, tmp_path):
    assert get_available_memory() == (20 * GB, "on this machine")
    write_file("cgroup", "0::/job/step")
    write_file("mountinfo", f"1 0 0:1 / {tmp_path}/v2 rw shared:4 - cgroup2 cgroup2 rw")
    write_file("v2/job/step/memory.max", "max")
    write_file("v2/job/memory.max", 8 * GB)
    write_file("v2/job/memory.current", 5 * GB)
    write_file("v2/job/memory.stat", f"anon {2 * GB}\nactive_file {GB}\ninactive_file {2 * GB}")
    write_file("v2/other/memory.max", GB)
    assert get_available_memory() == (6 * GB, f"in the cgroup {tmp_path}/v2/job")


def test_cgroup_v1_limit_below_a_containers_mount_root(write_file, tmp_path):
    write_file("cgroup", "5:cpu:/\n4:memory:/docker/abc/job\n0::/")
    write_file("mountinfo", f"1 0 0:1 /docker/abc {tmp_path}/v1 rw - cgroup cgroup rw,memory")
    write_file("v1/memory.limit_in_bytes", 2**63 - 4096)
    write_file("v1/job/memory.limit_in_bytes", 4 * GB)
    write_file("v1/job/memory.usage_in_bytes", 3 * GB)
    write_file("v1/job/memory.stat", f"inactive_file 0\ntotal_inactive_file {GB}")
    assert get_available_memory().size_bytes == 2 * GB


@pytest.mark.skipif(not psutil.LINUX, reason="resource limits are read on Linux")
@pytest.mark.parametrize(("name", "option"), [("RLIMIT_AS", "-v"), ("RLIMIT_DATA", "-d")])
def test_resource_limit_applies_only_to_this_process(write_file, monkeypatch, name, option):
    limits = {getattr(psutil, name): (3 * GB, 3 * GB)}
    process = types.SimpleNamespace(
        memory_info=lambda: types.SimpleNamespace(vms=GB, data=GB),
        rlimit=lambda resource: limits.get(resource, (psutil.RLIM_INFINITY,) * 2),
    )
    monkeypatch.setattr(psutil, "Process", lambda: process)
    check_available_memory([Allocation("workers", 2 * GB, {}, "workers")])
    with pytest.raises(ConfigError, match=f"under ulimit {option}"):
        check_available_memory([Allocation("a buffer", 2 * GB, {})])


def test_accelerator_limit_applies_only_to_device_allocations(write_file, monkeypatch):
    device = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": 5 * GB, "bytes_in_use": GB})
    monkeypatch.setattr(memory_limits.jax, "local_devices", lambda: [device])
    buffer = Allocation("a buffer", 7 * GB, {"buffer_size": 10}, "device")
    check_available_memory([buffer, Allocation("frames", 15 * GB, {})], device_count=2)
    with pytest.raises(ConfigError, match=r"4.00 GB .* accelerator: 7.00 GB .*--buffer-size 10"):
        check_available_memory([buffer])
