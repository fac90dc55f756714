import pytest

from nesterov_optax.demo.cli import main


@pytest.fixture
def command(capsys):
    """Runs the command line in this process, and returns its status, output and errors."""

    def call(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return call
