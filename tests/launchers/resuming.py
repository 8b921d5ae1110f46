"""What `--resume` must do on every engine. Each engine's tests call these."""

import contextlib
import json
import os
import threading

import psutil

from launchers import scenarios
from launchers.sites import eventually
from support import BYWAYS, client_command, freeze, wait_until

# A plain loop with no checkpoint. It writes to a journal, since a pod's log ends with the pod.
TRAINING = client_command("""
    import itertools, json, os, pathlib, sys
    from byways.base.address import Address
    from byways.observe import remote

    journal, last = (pathlib.Path(sys.argv[1], name) for name in ("journal", "last"))
    earlier = [json.loads(line) for line in journal.read_text().splitlines()]
    reached = max((entry.get("step", -1) for entry in earlier), default=-1)

    def note(**entry):
        with journal.open("a") as file:
            file.write(json.dumps(entry) + "\\n")

    def train(weights, batch):
        loss, grad = jax.value_and_grad(lambda w: ((jax.numpy.sin(w) - batch) ** 2).mean())(weights)
        return weights - 0.1 * grad, loss

    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    train, weights = jax.jit(train, donate_argnums=0), jax.device_put(np.ones(8), rows)
    for step in itertools.count():
        batch = jax.device_put(np.random.default_rng(step).random(8), rows)
        weights, loss = train(weights, batch)
        note(step=step, loss=float(loss).hex())
        if step == reached:
            proxy = Address.parse(os.environ["JAX_BACKEND_TARGET"].removeprefix("grpc://"), 0)
            counts = remote.call(proxy, None, "/status")["resume"]
            note(reached=reached, counts=counts, cwd=os.getcwd(), devices=jax.device_count())
        if last.exists() and step >= int(last.read_text()):
            break
        time.sleep(0.1 * (step > reached and not last.exists()))
""")


def _process(matches):
    found = [p for p in psutil.process_iter(["cmdline"]) if matches(p.info["cmdline"] or [])]
    assert len(found) == 1, found
    return found[0]


class Training:
    """A workload of two devices that trains until `finish`. All machines must see `folder`."""

    def __init__(self, site, name, folder=None):
        self.site, self.name, self.folder = site, name, folder or site.folder / name
        self.location = self.folder / "run of $it's"
        self.folder.mkdir(exist_ok=True)
        (self.folder / "journal").touch()

    def submit(self, *flags, under=()):
        flags = f"--name={self.name}", f"--resume={self.location}", "--max-replay=2", *flags
        self.site.job("submit", *flags, "--", *under, *TRAINING, self.folder)
        self.goes_on()

    def _entries(self, key, folder=None):
        lines = ((folder or self.folder) / "journal").read_text().split("\n")[:-1]
        return [entry for entry in map(json.loads, lines) if key in entry]

    def _reached(self):
        return max((entry["step"] for entry in self._entries("step")), default=-1)

    def resumptions(self):
        return self._entries("reached")

    def goes_on(self, steps=20):
        wanted = self._reached() + steps
        wait_until(lambda: self._reached() >= wanted, "further steps", 150)

    def is_saved(self):
        """Waits for a periodic snapshot, which is all that a kill leaves."""
        begun = len(self._entries("step"))
        wait_until(lambda: len(self._entries("step")) > begun + 60, "six seconds of steps", 150)

    @contextlib.contextmanager
    def resumes(self, in_order=True, timeout=150):
        """The block must make the program start again. A stop in order must lose no step."""
        before = len(self.resumptions())
        yield
        wait_until(lambda: len(self.resumptions()) > before, "the next run to catch up", timeout)
        entry = self.resumptions()[before]
        assert entry["counts"]["skipped"] > 0, entry
        if in_order:
            assert entry["counts"]["skipped"] > entry["reached"], entry
            assert entry["counts"]["computed"] == 0, entry
        self.goes_on()

    def kill_the_command(self):
        _process(lambda words: words[1:] == [*TRAINING[1:], str(self.folder)]).kill()

    @contextlib.contextmanager
    def slow_proxy(self, seconds):
        """Freezes the proxy, so that its last snapshot takes longer than a role's usual stop."""
        proxy = _process(lambda words: {"proxy", f"--resume={self.location}"} <= set(words))
        freeze(proxy.pid)
        (thaw := threading.Timer(seconds, proxy.resume)).start()
        try:
            yield
        finally:
            thaw.join()

    def has_ended(self):
        def ended():
            report = self.site.report(self.name)
            return report["status"] in ("Failed", "Cancelled") and report

        return eventually(ended, "the workload to end")

    def finish(self, *shape):
        """Lets the program end, and compares every loss of every run with an unbroken run's."""
        (unbroken := self.folder / "unbroken").mkdir()
        (unbroken / "journal").touch()
        (draft := unbroken / "last").write_text(str(self._reached() + 50))
        os.link(draft, self.folder / "last")
        self.site.job("wait", self.name)
        self.site.wait_until_released(self.name)
        self.site.run(*BYWAYS, "run", *shape, "--", *TRAINING, unbroken)
        losses, expected = (
            {(entry["step"], entry["loss"]) for entry in self._entries("step", folder)}
            for folder in (self.folder, unbroken)
        )
        assert losses == expected
        return self.site.report(self.name)


def end_in_every_way(training, processes, kill_head, *flags):
    """A failed command, a cancellation, a killed head, and one that is killed while suspended."""
    site, name = training.site, training.name
    training.submit("--max-restarts=1", *flags)
    assert "carries on" in site.job("resume", name).stderr
    with training.resumes():
        training.kill_the_command()
    assert site.report(name)["restarts"] == 1

    with training.resumes():
        with training.slow_proxy(seconds=7):
            scenarios.cancel(site, name)
        assert site.report(name)["status"] == "Cancelled"
        both = [site.start(processes, "job", "resume", name) for _ in range(2)]
        assert sum("starts again" in each.finish() for each in both) == 1
    assert site.report(name)["restarts"] == 0

    training.is_saved()
    with training.resumes(in_order=False):
        kill_head()
        training.has_ended()
        assert "starts again" in site.job("resume", name).stderr

    with training.resumes():
        site.job("suspend", name)
        assert site.report(name)["status"] == "Suspended"
        kill_head()
        training.has_ended()
        assert "starts again" in site.job("resume", name).stderr

    assert training.finish("--hosts=2")["status"] == "Succeeded"
    assert len(training.resumptions()) == 4
    assert "nothing to resume" in site.job("resume", name).stderr
