"""The examples that use other people's libraries, each against its local run."""

import importlib.metadata
import importlib.util
import sys

import numpy as np
import pytest

from support import ROOT, losses_in


def needs(*modules):
    missing = [name for name in modules if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


@pytest.fixture
def example(processes):
    def run(name, *arguments, cluster=None, **variables):
        env = (cluster.env if cluster else {}) | variables
        return processes.start(
            sys.executable, ROOT / "examples" / name, *arguments, env=env
        ).finish()

    return run


@needs("flax", "optax")
@pytest.mark.slow
def test_flax_and_orbax_train_and_resume(shared_cluster, example, tmp_path):
    if [importlib.metadata.version(name) for name in ("flax", "jax")] == ["0.12.12", "0.12.2"]:
        pytest.skip("Flax 0.12.12 cannot be imported with jax 0.12.2")

    def train(folder, steps, **options):
        return example("flax_training.py", tmp_path / folder, f"--steps={steps}", **options)

    expected = losses_in(train("local", 15))
    first = train("run", 5, cluster=shared_cluster)
    second = train("run", 10, cluster=shared_cluster)
    last = train("run", 15)  # Local JAX reads what the cluster wrote.
    assert "resumed after step 5" in second and "resumed after step 10" in last
    np.testing.assert_allclose(losses_in(first + second + last), expected, atol=1e-4)
    assert expected[-1][1] < 0.7 * expected[0][1]
