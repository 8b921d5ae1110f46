"""Turns failed trials and slow figures into findings, each with its culprit and a fix."""

from collections.abc import Iterator, Sequence

from byways.base.errors import abridge
from byways.diagnosis.check.figures import FAR, Figures, Measure, Quantity, common_causes
from byways.diagnosis.check.trials import Trial
from byways.diagnosis.findings import Finding, problem, warning

_NETWORK = "look at the network cards, the cables and the switch, and at --advertise"
_SLOW = {
    Quantity.CALL: ("slow-host", "answers a call in", "look for other processes there"),
    Quantity.SPEED: ("slow-host", "computes at", "look for heat, power caps and other processes"),
    Quantity.BANDWIDTH: ("slow-link", "carries", _NETWORK),
    Quantity.LATENCY: ("slow-link", "has a latency of", _NETWORK),
    Quantity.ALL_REDUCE: ("slow-slice", "all-reduces", "look at the links between its devices"),
}


class WrongError(Exception):
    """A test computation gave wrong values on some devices."""

    def __init__(self, what: str, devices: Sequence[int]) -> None:
        listed = abridge(", ".join(map(str, devices)), 100)
        super().__init__(f"{what} gave wrong values on device{'s' * (len(devices) > 1)} {listed}")


def subject_of(measure: Measure) -> str:
    if measure.is_link:
        return "the link from {} to {}".format(*(host.name for host in measure.hosts))
    if measure.quantity is not Quantity.ALL_REDUCE:
        return measure.hosts[0].name
    slices = {host.slice for host in measure.hosts}
    return "between slices" if len(slices) > 1 else f"slice {slices.pop()}"


def explain_failure(trial: Trial, error: BaseException, timeout: float) -> Finding:
    if isinstance(error, WrongError):
        fix = "take it out of service: its hardware, its driver or its jaxlib is faulty"
        return problem("wrong-values", f"{trial.subject}: {error}", fix)
    if isinstance(error, TimeoutError):
        fix = "see in `byways status` whether it is frozen or busy, or raise --timeout"
        return problem("unfinished", f"{trial.subject} did not finish in {timeout:g} s", fix)
    fix = "look this message up in docs/troubleshooting.md, and read the workers' logs"
    return problem("failed", f"{trial.subject}: {abridge(str(error), 1000)}", fix)


def explain_slowness(figures: Figures, slow: Figures, shared: bool) -> Iterator[Finding]:
    """Yields a finding for each slow host or link.

    If the cluster was `shared` with other busy clients, the findings are only warnings.
    """

    def finding(name: str, text: str, fix: str) -> Finding:
        if shared:
            return warning(name, text, f"check again once other clients are idle. Then {fix}")
        return problem(name, text, fix)

    culprits = common_causes(figures, slow)
    for host in culprits:
        text = f"every link of {host.name} is over {FAR} times slower than its peers"
        yield finding("slow-host", text, _NETWORK)
    for measure, peers in slow.items():
        if not (measure.is_link and set(measure.hosts) & set(culprits)):
            name, verb, fix = _SLOW[measure.quantity]
            own, usual = map(measure.quantity.spell, (figures[measure], peers))
            yield finding(name, f"{subject_of(measure)} {verb} {own}, against {usual}", fix)
