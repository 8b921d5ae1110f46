import pytest

pytest.register_assert_rewrite("launchers.resuming", "launchers.scenarios", "launchers.sites")


def pytest_configure(config):
    config.addinivalue_line("markers", "engines: starts a real Slurm or Kubernetes; needs root")


@pytest.fixture(autouse=True)
def own_defaults(tmp_path, monkeypatch):
    """No test sees the user's defaults or cluster, or another test's."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-kubeconfig"))


@pytest.fixture
def cli(capsys):
    """Runs `byways` in this process. Returns what it printed: on failure, its error."""
    from byways.cli import main

    def run(*arguments, status=0):
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as exit_:
            code = exit_.code
        printed = capsys.readouterr()
        assert code == status, printed
        run.stderr = printed.err
        return printed.err if status else printed.out

    return run
