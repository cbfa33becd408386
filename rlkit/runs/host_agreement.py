"""Checks that all hosts of a multi-host run start from the same config and checkpoint."""

from collections.abc import Collection, Mapping
from typing import Any

from rlkit import parallel
from rlkit._descriptions import diff_configs
from rlkit.errors import RunFolderError


def check_hosts_agree(
    config: Mapping[str, Any], may_change: Collection[str], counters: Mapping[str, Any]
) -> None:
    """Raise `RunFolderError` if a host differs from host 0, since their replicas would diverge.

    This is a collective operation: every host must call it.

    Args:
        config: This host's result of `build_run_config`.
        may_change: The names of the flags that may differ between hosts.
        counters: Other values that must be equal, such as the step to resume from.
    """
    flags = {name: value for name, value in config["flags"].items() if name not in may_change}
    local_values = {**flags, "protocol": config["protocol"], "script": config["script"], **counters}
    primary_values, *other_values = parallel.gather(local_values)
    for host_index, host_values in enumerate(other_values, start=1):
        differences = diff_configs(primary_values, host_values, (), ())
        if differences:
            raise RunFolderError(
                "hosts need the same flags and a shared run directory, but from host 0 to host "
                f"{host_index}, {'; '.join(differences)}"
            )
