import pytest
import typer.main
from typer.testing import CliRunner

from pipelines.cli import app

ROOT = typer.main.get_command(app)
COMMANDS = [
    *([name] for name in ROOT.commands),
    *(
        [group, name]
        for group in ("registry", "jobs", "labels", "store")
        for name in ROOT.commands[group].commands
    ),
]


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_every_command_has_help_with_an_example(command):
    shown = CliRunner().invoke(app, [*command, "--help"])
    assert shown.exit_code == 0
    assert f"Example: cmi {' '.join(command)}" in shown.output
