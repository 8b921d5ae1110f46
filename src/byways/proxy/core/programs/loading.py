"""Creates the right `Executable` for each kind of program that a client compiles."""

from collections.abc import Callable, Iterator
from datetime import datetime

from byways.ifrt import builtin_programs as requests
from byways.proxy.core.cluster.device_lists import DeviceList
from byways.proxy.core.data.mover import Mover
from byways.proxy.core.data.plugin_transfers import PluginTransfers
from byways.proxy.core.programs.colocated import ColocatedExecutable
from byways.proxy.core.programs.executable import Executable, XlaExecutable
from byways.proxy.core.programs.packing import Packing, Unpacking
from byways.proxy.core.programs.persistence import RestoringArrays, SavingArrays
from byways.proxy.core.programs.profiling import Profiling
from byways.proxy.core.programs.resharding import Resharding
from byways.proxy.core.programs.sessions import Answered, LookingUp, Offering, Publishing
from byways.proxy.core.programs.transfers import Fetching, Uploading
from byways.proxy.core.services.compiling import CompiledProgram
from byways.proxy.core.services.published import Holder, Published


class Loader:
    """Makes one client's executables: XLA programs, colocated functions and built-in programs."""

    def __init__(
        self,
        session: Holder,
        published: Published,
        interrupt: Callable[[int], None],
        mover: Mover,
        transfers: PluginTransfers,
        numbers: Iterator[int],
        handles: Iterator[int],
        now: Callable[[], datetime],
    ) -> None:
        self._table, self._log, self._mover = session.table, session.log, mover
        self._session, self._published, self._interrupt = session, published, interrupt
        self._transfers = transfers
        self._offers: dict[int, list[int]] = {}
        self._numbers, self._handles, self._now = numbers, handles, now

    def xla(self, program: CompiledProgram, device_list: DeviceList) -> XlaExecutable:
        return XlaExecutable(self._table, self._log, next(self._numbers), program, device_list)

    def colocated(self, data: bytes) -> Executable:
        return ColocatedExecutable(self._table, self._log, next(self._numbers), data)

    def builtin(self, data: bytes) -> Executable:
        table, log = self._table, self._log
        match request := requests.read_request(data):
            case requests.Writes():
                return SavingArrays(table, log, request.write_requests)
            case requests.Reads():
                return RestoringArrays(table, log, request.read_requests)
            case requests.Reshard():
                return Resharding(table, log, self._mover, request)
            case requests.Unpacks():
                return Unpacking(table, log, self._mover, self._handles, request)
            case requests.Packs():
                return Packing(table, log, request)
            case requests.Upload():
                return Uploading(table, log, self._transfers, request)
            case requests.Fetch():
                return Fetching(table, log, self._transfers, request)
            case requests.Profile():
                return Profiling(table, log, next(self._numbers), request, self._now())
            case requests.Offer():
                return Offering(self._session, self._offers, next(self._numbers), request)
            case requests.Publish():
                return Publishing(self._session, self._published, self._offers, request)
            case requests.Lookup():
                return LookingUp(self._session, self._published, request)
            case requests.Unpublish():
                self._published.unpublish(request.name)
                return Answered(self._session)
            case requests.Names():
                return Answered(self._session, sorted(self._published.trees))
            case requests.Interrupt():
                self._interrupt(request.serial)
                return Answered(self._session)
