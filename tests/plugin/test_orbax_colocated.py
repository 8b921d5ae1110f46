"""Orbax's colocated Python dispatcher, with the plugin."""

import threading

import jax
import numpy as np
import pytest

from support import sharded

ocp = pytest.importorskip("orbax.checkpoint")
pytest.importorskip("cloudpickle")
from orbax.checkpoint._src.multihost.dispatchers import ColocatedPythonDispatcher  # noqa: E402


@pytest.mark.slow
def test_a_step_may_donate_what_is_still_being_saved(devices, tmp_path):
    donated = threading.Event()

    class Late(ColocatedPythonDispatcher):
        def dispatch(self, *args, **kwargs):
            assert donated.wait(120)
            return super().dispatch(*args, **kwargs)

    handler = ocp.type_handlers.ArrayHandler(dispatcher=Late())
    registry = ocp.type_handlers.create_type_handler_registry((jax.Array, handler))
    values = np.arange(64, dtype=np.float32).reshape(8, 8)
    state = {
        "split": jax.device_put(values, sharded(devices[:2], "x")),
        "whole": jax.device_put(values + 1, sharded(devices[:2])),
    }
    step = jax.jit(lambda state: jax.tree.map(lambda x: -x, state), donate_argnums=0)
    with ocp.AsyncCheckpointer(
        ocp.PyTreeCheckpointHandler(type_handler_registry=registry)
    ) as saver:
        saver.save(tmp_path / "c", state)
        np.testing.assert_array_equal(step(state)["split"], -values)
        donated.set()
        assert all(array.is_deleted() for array in state.values())
    as_numpy = dict.fromkeys(state, ocp.RestoreArgs(restore_type=np.ndarray))
    restored = ocp.PyTreeCheckpointer().restore(tmp_path / "c", restore_args=as_numpy)
    np.testing.assert_equal(restored, {"split": values, "whole": values + 1})
