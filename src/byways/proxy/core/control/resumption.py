"""Coordinates what all clients store under `--resume`, so that a restarted job can go on."""

from collections import deque
from collections.abc import Callable, Iterator

from byways.base.errors import Failure
from byways.proxy.core.control.recovery_coordinator import PATIENCE_SECONDS
from byways.proxy.core.recovery.snapshotter import Snapshotter
from byways.proxy.core.resume.progress import MAX_PROGRAMS, Totals
from byways.proxy.core.resume.publications import Publications
from byways.proxy.core.resume.record import Past, Record, Setup
from byways.proxy.core.services.published import Holder, Published
from byways.proxy.core.session.session import Session


class Resumption:
    """The `--resume` state that clients share: what is stored, and who is still saving."""

    def __init__(
        self,
        setup: Setup,
        sessions: dict[int, Session],
        published: Published,
        is_batch: bool,
        wake: Callable[[], None],
    ) -> None:
        self._sessions = sessions
        self.record = Record(setup, self._names_in_use, wake)
        # Only a batch run keeps track of finished programs. Elsewhere, the next client is more
        # likely to be an edited version of the last program than its next stage.
        self.totals = Totals(finished=deque(maxlen=MAX_PROGRAMS * is_batch))
        self.publications = Publications(self.record, published, self._snapshotter_of)
        self.leaving: dict[Session, float] = {}
        """The sessions still saving their arrays, each with the seconds since its client left."""

    @property
    def idle(self) -> bool:
        """Whether the proxy could end now, and lose nothing."""
        return not self.leaving and self.publications.idle and self.record.idle

    def past(self) -> Past | Failure | None:
        """Returns what earlier runs have stored, for a new client, or None if it has to wait.

        It waits while the record is being read, or a departed client's last snapshot is being
        stored.
        """
        return None if self.leaving else self.record.past()

    def saved(self) -> list[Session]:
        """Go on saving departed clients' arrays. Remove and return the sessions that are done."""
        done = []

        def save(session: Session, seconds: float) -> None:
            assert session.resumer is not None
            session.resumer.advance()
            if session.resumer.saver.save_now(patient=seconds < PATIENCE_SECONDS):
                done.append(session)

        for session, seconds in list(self.leaving.items()):
            session.guard(save, session, seconds)
        for session in done:
            del self.leaving[session]
        return done

    def tick(self, elapsed: float) -> None:
        self.record.tick(elapsed)
        self.publications.tick(elapsed)
        self.leaving = {session: seconds + elapsed for session, seconds in self.leaving.items()}

    def advance(self) -> None:
        self.publications.advance()
        self.record.advance()

    def _snapshotter_of(self, holder: Holder) -> Snapshotter:
        repairer = self._sessions[holder.number].repairer
        assert repairer is not None
        return repairer.protector.snapshotter

    def _names_in_use(self) -> Iterator[str]:
        yield from self.publications.names_in_use()
        for session in self._sessions.values():
            yield from self._snapshotter_of(session).file_names()
            yield from session.resumer.names_in_use() if session.resumer else ()
