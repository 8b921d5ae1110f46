"""The SSH engine, which runs workloads on the machines of a hostfile."""

import dataclasses
import shlex
from pathlib import Path

from byways.base.errors import BywaysError
from byways.launch.local.background import LocalEngine
from byways.launch.local.folder import Folder, Record
from byways.launch.local.size import SIZE_FORMAT, Machine, Size
from byways.launch.spec.workload import Workload
from byways.launch.ssh.hostfile import read_hostfile
from byways.launch.ssh.machines import check_machines, python_command


def machines_of(settings: Workload) -> list[list[Machine]]:
    if settings.hostfile is None:
        raise BywaysError("name the machines with --hostfile FILE, one [user@]host on each line")
    slices = settings.physical_slices if settings.slices > 1 else 1
    return read_hostfile(Path(settings.hostfile), slices, settings.devices)


def sized_by_hostfile(settings: Workload) -> Workload:
    if settings.hosts or settings.shape_name:
        raise BywaysError("with --on ssh the hostfile gives the shape: drop --hosts and --topology")
    if (slices := len(machines_of(settings)) - settings.spare_slices) < 1:
        raise BywaysError("the hostfile has no slice besides the spares: give its lines slice=N")
    return dataclasses.replace(settings, slices=slices)


class SshEngine(LocalEngine):
    """Runs each workload's head as a background process here, and its workers over SSH."""

    head_module = "byways.launch.ssh.head"

    def render(self) -> str:
        keeper = "-Pm", "byways.launch.ssh.keeper"
        return super().render() + "".join(
            f"\n# Slice {index}\n"
            + "".join(
                f"{shlex.join(python_command(self.settings, machine.host, *keeper))}\n"
                for machine in machines
            )
            for index, machines in enumerate(machines_of(self.settings))
        )

    def submit(self) -> str:
        groups = check_machines(self.settings, machines_of(self.settings))
        folder = self.claim(Record.of(self.settings))
        folder.keep_size(Size(SIZE_FORMAT, self.settings.slices, dict(enumerate(groups))))
        return self._start_head(folder)

    def _check_again(self, folder: Folder) -> None:
        """Repeats `submit`'s checks of the machines, and stores what they report.

        That includes the address at which each reaches the head, which a reboot may have changed.
        """
        size = folder.size()
        groups = check_machines(folder.workload(), list(size.physical.values()))
        physical = dict(zip(size.physical, groups, strict=True))
        folder.keep_size(Size(SIZE_FORMAT, size.slices, physical))

    def resize(self, name: str, slices: int | None, hostfile: str | None = None) -> int:
        """Adds the hostfile's new machines as further slices, or shrinks to `slices`."""
        folder = self.folder(name)
        size = folder.size()
        if hostfile is None:
            if slices is not None and slices > size.slices:
                raise BywaysError("name the machines to add with --hostfile FILE")
            return super().resize(name, slices)
        if slices is not None:
            raise BywaysError("give --hostfile to add slices, or --slices to remove some, not both")
        workload = folder.record().workload
        known = {machine.host for machines in size.physical.values() for machine in machines}
        groups = read_hostfile(Path(hostfile), devices=workload.devices)
        groups = [new for group in groups if (new := [b for b in group if b.host not in known])]
        return self._ask_to_resize(
            name, size.slices + len(groups), check_machines(workload, groups)
        )
