"""The proxy's HTTP routes: status, metrics, probes, the status page and operators' commands."""

import functools
from http import HTTPStatus
from typing import Any

from byways.base.address import is_loopback
from byways.base.errors import Code, Failure, refusal
from byways.base.topology import plural
from byways.observe import page
from byways.observe.http import Request, Response
from byways.protocol import instructions as ins
from byways.protocol.readings import BOUNDS
from byways.proxy.admin.reach import describe_worker, try_links
from byways.proxy.admin.repair import describe_repair, record_repair
from byways.proxy.admin.resizing import resize
from byways.proxy.admin.status import Status
from byways.proxy.admin.survey import Surveyor
from byways.proxy.core.cluster.fleet import State
from byways.proxy.core.dispatch.shares import read_weight
from byways.proxy.core.proxy import Proxy
from byways.proxy.core.session.session import Session
from byways.proxy.io.access import Access, monitor_refusal
from byways.proxy.io.compiler import CompilerProcess
from byways.proxy.io.placement import Placement

_DISCONNECTED = Failure.of(Code.CANCELLED, "an operator ended it with `byways disconnect`")


def _probe(problem: str | None) -> Response:
    if problem is None:
        return Response.json({"ok": True})
    return Response.json({"ok": False, "error": problem}, HTTPStatus.SERVICE_UNAVAILABLE)


def _shows_page(access: Access, request: Request) -> bool:
    """Whether this request may get the status page.

    The page is served only on loopback, so that a token typed into it is never sent in the clear.
    """
    return (access.relayed or is_loopback(request.peer.host)) and request.names_loopback


class Admin:
    """Answers the HTTP requests on the proxy's port."""

    def __init__(self, proxy: Proxy, placement: Placement, compiler: CompilerProcess) -> None:
        self._proxy, self._placement = proxy, placement
        self._compiler, self._surveyor = compiler, Surveyor(proxy)
        self._status = Status(proxy, placement, compiler)
        if proxy.outages is not None:
            proxy.outages.on_repair = functools.partial(record_repair, proxy, placement.history)

    async def serve(self, access: Access, request: Request) -> Response:
        # These routes come before the token check, since a kubelet's probe has no token.
        match request.method, request.path:
            case "GET", "/healthz":
                return _probe(self._proxy.availability.failure and "the run has failed")
            case "GET", "/readyz":
                return _probe(self._proxy.availability.why_not_ready())
            case "GET", path if path in page.FILES:
                return self._page(access, request)
        self._admit(access, request)
        match request.method, request.path:
            case "GET", "/status":
                return Response.json(await self._describe(access, request, live=False))
            case "GET", "/repair":
                return Response.json(
                    {"repair": describe_repair(self._proxy, self._placement.history)}
                )
            case "GET", "/status/live":
                status = await self._describe(access, request, live=True)
                return Response.json(status | {"bounds": BOUNDS})
            case "GET", "/metrics":
                return await self._metrics()
            case "GET", "/reach":
                return Response.json(await try_links(self._proxy))
            case "GET", "/scratch":
                return Response.json({"problem": await self._compiler.check_scratch()})
            case "POST", "/suspend" | "/resume":
                return Response.json(self._suspend_or_resume(request))
            case "POST", "/disconnect":
                session = self._client(request.json())
                self._proxy.close(session, _DISCONNECTED)
                return Response.json({"client": session.name})
            case "POST", "/resize":
                return Response.json(resize(self._proxy, self._placement, request.json()))
            case "POST", "/share":
                session = self._client(order := request.json())
                self._proxy.share(session, read_weight(order.get("weight")))
                return Response.json({"client": session.name})
            case "POST", "/interrupt":
                if (session := self._client(request.json())).admitted:
                    session.guard(session.interrupt)
                return Response.json({"client": session.name})
            case "POST", "/chaos":
                return Response.json(self._chaos(request.json()))
        raise refusal(f"there is no route {request.method} {request.path}", Code.UNIMPLEMENTED)

    def _page(self, access: Access, request: Request) -> Response:
        if not _shows_page(access, request):
            text = "the status page is only on loopback: open a tunnel, and use localhost"
            raise refusal(text, Code.PERMISSION_DENIED)
        # With a token, the page must load first, so that it can ask the user for the token.
        if access.token is None and access.monitor is None:
            self._admit(access, request)
        return page.page_file(request.path)

    def _admit(self, access: Access, request: Request) -> None:
        if access.is_monitor(request.token):
            if request.method != "GET":
                raise monitor_refusal()
            return
        access.check(request.peer, request.own, request.token)
        if access.token is None and not access.anyone:
            request.check_host_is_loopback()

    async def _metrics(self) -> Response:
        # Imported late, so that only a proxy that is scraped loads the metrics library.
        from byways.proxy.admin import metrics

        findings = await self._surveyor.survey(allow_cached=True)
        return metrics.expose(self._proxy, self._placement, self._compiler, findings)

    async def _describe(self, access: Access, request: Request, live: bool) -> dict[str, Any]:
        """Build the status JSON. Its URLs use the request's host, so they work through a tunnel."""
        base = f"http://{request.host or request.own}/"
        findings = await self._surveyor.survey(allow_cached=live)
        return self._status.describe(findings, buckets=live) | {
            "needs_token": access.token is not None,
            "metrics_url": f"{base}metrics",
            "page_url": base if _shows_page(access, request) else None,
        }

    def _suspend_or_resume(self, request: Request) -> dict[str, Any]:
        """Begin to suspend or resume the cluster, and return the state of repair.

        This does not wait: the status later shows whether a suspension has saved the arrays.
        """
        # Require JSON, which another site's page cannot send without a CORS preflight.
        request.json()
        if (recovery_coordinator := self._proxy.recovery_coordinator) is None:
            text = "only a cluster with repair and --scratch can be suspended"
            raise refusal(text, Code.FAILED_PRECONDITION)
        if request.path == "/suspend":
            recovery_coordinator.suspend()
        else:
            recovery_coordinator.resume()
        self._proxy.wake()
        return {"repair": describe_repair(self._proxy, self._placement.history)}

    def _client(self, order: Any) -> Session:
        name = str(order.get("client") if isinstance(order, dict) else None)
        slots = self._proxy.slots
        for session in (*slots, *self._proxy.queued):
            if name in (session.name, str(slots.get(session, session.name))):
                return session
        known = ", ".join(f"{slot} ({session.name})" for session, slot in slots.items())
        raise refusal(f"there is no client {name!r}. The clients are: {known or 'none'}")

    def _chaos(self, order: Any) -> dict[str, Any]:
        fleet = self._proxy.fleet
        match order:
            case {
                "action": "kill" | "freeze" as action,
                "slice": int(index),
                "host": int() | None as host,
                "seconds": int() | float() | None as seconds,
            }:
                pass
            case _:
                raise refusal("chaos takes an action (kill or freeze), slice, host and seconds")
        if not 0 <= index < len(fleet.slices):
            count = plural(len(fleet.slices), "slice")
            raise refusal(f"there is no slice {index}: the cluster has {count}, numbered from 0")
        host_slots, lease = fleet.host_slots_in(index), fleet.slices[index].lease
        if lease is None or fleet.slices[index].state is not State.READY:
            raise refusal(f"slice {index} has no workers now", Code.FAILED_PRECONDITION)
        if host is not None and not 0 <= host < len(host_slots):
            raise refusal(
                f"slice {index} has no host {host}: choose from 0 to {len(host_slots) - 1}"
            )
        victims = host_slots if host is None else [host_slots[host]]
        self._proxy.outbox.post_directly(victims, ins.Sabotage(action == "freeze", seconds))
        return {
            "workers": [
                describe_worker(lease.workers[host_slot.host_in_slice]) for host_slot in victims
            ]
        }
