"""Protection is kept up within its bounds, or the status says that it is not."""

import jax
import numpy as np
import pytest

from byways.proxy.core.recovery.pace import OVERFLOW_ENTRIES
from byways.worker.reports.available import room_in
from striking import frozen, strike, wait_for_trouble, wait_until_safe
from support import error_of, wait_until, worker_pid

MIB = 1 << 20


def wait_for_no_trouble(cluster):
    wait_until(lambda: not cluster.status()["repair"]["trouble"], "the copies to be made")
    wait_until_safe(cluster)


@pytest.mark.slow
def test_a_failed_copy_is_made_again_for_an_idle_client(start_cluster, tmp_path):
    cluster = start_cluster(scratch=tmp_path / "scratch", max_replay=2)
    (obstacle := tmp_path / "scratch/cuts").touch()
    w = jax.device_put(np.arange(4)) + 1
    assert "could not write" in wait_for_trouble(cluster)
    obstacle.unlink()
    wait_for_no_trouble(cluster)
    strike(cluster, 0)
    assert w.tolist() == [1, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.parametrize("scratch", [False, True])
def test_what_does_not_fit_goes_to_scratch_or_is_reported(start_cluster, tmp_path, scratch):
    location = tmp_path / "scratch" if scratch else None
    cluster = start_cluster(slices=2, max_replay=2, repair_memory="5MiB", scratch=location)
    arrays = [jax.device_put(np.full(MIB, n, np.int32), jax.devices()[n]) for n in (0, 1)]
    if scratch:
        wait_until(lambda: cluster.status()["repair"]["scratch_bytes"] == 8 * MIB, "the files")
        wait_for_no_trouble(cluster)
    else:
        assert "do not fit on slice" in wait_for_trouble(cluster)
        wait_until(lambda: not cluster.status()["repair"]["orders"], "the uploads to be dropped")
    assert cluster.status()["repair"]["copy_bytes"] <= 10 * MIB
    strike(cluster, 1)
    assert arrays[0].sum() == 0
    if scratch:
        assert arrays[1].sum() == MIB
    else:
        assert "--repair-memory" in error_of(arrays[1].sum())


@pytest.mark.slow
def test_the_history_is_bounded_while_copying_stalls(start_cluster):
    cluster, count, steps = start_cluster(slices=2, worker_timeout=120), 500, 0
    up = jax.jit(lambda state: [w + 2 for w in state], donate_argnums=0)
    down = jax.jit(lambda state: [w - 1 for w in state], donate_argnums=0)
    state = [jax.device_put(np.int32(0), jax.devices()[0]) for _ in range(count)]
    with frozen(worker_pid(cluster, 1)):
        while steps * 2 * count < 2 * OVERFLOW_ENTRIES:
            state, steps = down(up(state)), steps + 1
        state[0].block_until_ready()
        repair = cluster.status()["repair"]
    assert repair["orders"] * count <= OVERFLOW_ENTRIES * 9 // 8
    assert "fell so far behind" in repair["trouble"]
    wait_for_no_trouble(cluster)
    wait_until(
        lambda: cluster.status()["repair"]["copy_bytes"] == 2 * 4 * count, "old copies to go"
    )
    strike(cluster, 0)
    assert {int(w) for w in state} == {steps}


@pytest.mark.parametrize(
    ("files", "room"),
    [
        ({"memory.max": "1000", "memory.current": "700", "memory.stat": "inactive_file 50"}, 350),
        ({"memory.max": "max", "memory.current": "700", "memory.stat": "inactive_file 50"}, None),
        (
            {
                "memory.limit_in_bytes": "1000",
                "memory.usage_in_bytes": "900",
                "memory.stat": "inactive_file 1\ntotal_inactive_file 20",
            },
            120,
        ),
        ({}, None),
    ],
)
def test_the_room_that_a_container_has_left(tmp_path, files, room):
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    assert room_in(tmp_path) == room
