"""Flags for data parallelism over devices and hosts."""

import atexit
import contextlib
import functools
import ipaddress
import os
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh

from rlkit import parallel
from rlkit.errors import ConfigError
from rlkit.experiment.flags.numbers import Count, Natural
from rlkit.experiment.flags.run import RunFlags, this_time


@dataclass(frozen=True)
class DeviceFlags(RunFlags):
    """Adds the flags for data parallelism over devices and hosts.

    `mesh` is the device mesh, which `make_run` and `make_collector` use. `connection` joins the
    other hosts. A resume does not restore these flags.

    Examples:
        >>> import jax
        >>> from rlkit.experiment import flags
        >>> flags.DeviceFlags(data_parallel=True).mesh.size == jax.device_count()
        True
    """

    data_parallel: bool = this_time(False)
    """Use every device that JAX sees instead of the first. Implied by --coordinator."""
    coordinator: str | None = this_time(None)
    """ADDRESS:PORT of host 0 in a multi-host run, or auto on Slurm, Open MPI or a TPU pod."""
    hosts: Count = this_time(1)
    """Number of host processes, unless --coordinator is auto."""
    host: Natural = this_time(0)
    """Index of this host process, from 0."""

    @functools.cached_property
    def mesh(self) -> Mesh | None:
        """A mesh of every host's devices, or None without data parallelism."""
        return parallel.make_mesh() if self.data_parallel or self.coordinator else None

    @contextlib.contextmanager
    def connection(self) -> Iterator[None]:
        """Initialise `jax.distributed` if `coordinator` is set.

        Raises:
            ConfigError: The host flags are inconsistent, or the coordinator cannot be joined.
        """
        self._check_host_flags()
        if self.coordinator is None:
            yield
            return
        options = self._get_distributed_options(self.coordinator)
        # Only host 0 writes to the compilation cache, so per-host caches would differ.
        if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
            jax.config.update("jax_enable_compilation_cache", False)
        try:
            jax.distributed.initialize(**options)
        except (ValueError, RuntimeError) as error:
            raise ConfigError(f"cannot join --coordinator {self.coordinator}: {error}") from error
        try:
            yield
        except BaseException as error:
            exit_code = error.code if isinstance(error, SystemExit) else 1
            atexit.register(_exit_immediately, exit_code)
            raise

    def _check_host_flags(self) -> None:
        if self.coordinator in (None, "auto"):
            for name in ("hosts", "host"):
                if getattr(self, name) != getattr(DeviceFlags, name):
                    raise ConfigError(f"--{name} needs --coordinator ADDRESS:PORT")
        if self.coordinator is None:
            return
        if self.run_dir is None:
            raise ConfigError("--coordinator needs a --run-dir that all hosts share")
        if self.host >= self.hosts:
            raise ConfigError(f"--host must be below --hosts ({self.hosts}), got {self.host}")

    def _get_distributed_options(self, coordinator: str) -> dict[str, Any]:
        """Return the keyword arguments of `jax.distributed.initialize`."""
        if coordinator == "auto":
            return {}
        hostname, _, port = coordinator.rpartition(":")
        if not (hostname and port.isdecimal() and 0 < int(port) < 2**16):
            raise ConfigError(f"--coordinator must be ADDRESS:PORT or auto, got {coordinator!r}")
        options = {
            "coordinator_address": coordinator,
            "cluster_detection_method": "deactivate",
            "num_processes": self.hosts,
            "process_id": self.host,
        }
        # By default, JAX listens on every interface.
        if self.host == 0 and "JAX_COORDINATOR_BIND_ADDRESS" not in os.environ:
            options["coordinator_bind_address"] = f"{_resolve_bind_address(hostname)}:{port}"
        return options


def _resolve_bind_address(hostname: str) -> str:
    """Resolve the coordinator's `hostname` to one IP address, preferably a routable IPv4 one."""
    hostname = hostname.strip("[]")
    try:
        records = socket.getaddrinfo(hostname, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot resolve {hostname!r} in --coordinator: {error}") from error
    addresses = [ipaddress.ip_address(socket_address[0]) for *_, socket_address in records]
    address = min(addresses, key=lambda ip: (ip.is_loopback, ip.is_link_local, ip.version))
    if address.is_loopback and hostname not in ("localhost", str(address)):
        print(
            f"{hostname} resolves to {address} on this host, so only local processes can join. "
            "For other machines, set --coordinator to an IP address at which they reach this one",
            file=sys.stderr,
        )
    return str(address) if address.version == 4 else f"[{address}]"


def _exit_immediately(exit_code: Any) -> None:
    """Skip JAX's shutdown barrier, which deadlocks with hosts that wait for this one's rollout."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(exit_code)
