"""The plugin programs: saving, restoring, resharding and profiling, all done by workers."""

from byways.ifrt import plugin_programs as requests
from byways.proxy.executable import Executable
from byways.proxy.plugins.persistence import Restoring, Saving
from byways.proxy.plugins.profiling import Profiling
from byways.proxy.plugins.resharding import Resharding
from byways.proxy.scope import Scope


def plugin_executable(scope: Scope, data: bytes) -> Executable:
    match request := requests.read_request(data):
        case requests.Writes():
            return Saving(scope, request.write_requests)
        case requests.Reads():
            return Restoring(scope, request.read_requests)
        case requests.Reshard():
            return Resharding(scope, request)
        case requests.Profile():
            return Profiling(scope, request)
