import sys

from numpy.testing import assert_allclose

from support import ROOT, losses_in


def test_the_demo_has_the_losses_of_local_jax(processes):
    demo = [sys.executable, ROOT / "examples" / "train_transformer.py", "--steps=20"]
    output = processes.byways("run", "--slices=2", "--hosts=2", "--", *demo).finish()
    local = processes.start(
        *demo, env={"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    ).finish()
    assert "mesh {'data': 2, 'model': 2}" in output
    losses = losses_in(output)
    assert losses[-1][0] == 20
    assert losses[-1][1] < 0.7 * losses[0][1]
    assert_allclose(losses, losses_in(local), rtol=1e-5)
