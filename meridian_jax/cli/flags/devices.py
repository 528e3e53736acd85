"""The flags that choose devices, and that join several hosts."""

from typing import Any

from absl import flags


def define(values: flags.FlagValues) -> None:
    """Adds --mesh."""
    about = "DxM splits the batch over D devices and the target over M. By default, one device."
    flags.DEFINE_string("mesh", None, about, flag_values=values, module_name="Devices")


def define_hosts(values: flags.FlagValues) -> None:
    """Adds the flags that join several hosts."""
    where: dict[str, Any] = {"flag_values": values, "module_name": "Devices"}
    about = "HOST:PORT of process 0, to join several hosts; or auto on a TPU pod or under Slurm."
    flags.DEFINE_string("coordinator", None, about, **where)
    flags.DEFINE_integer("num_processes", None, "How many join the coordinator.", **where)
    flags.DEFINE_integer("process_id", None, "Which this is, from 0. Only 0 prints.", **where)
