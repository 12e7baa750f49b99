"""The output of every command on stored results changes only when that is meant."""

import pytest

from tests.compatibility.frozen import COMMANDS, FOLDER, output_of


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_gives_its_frozen_output(name, tmp_path):
    assert output_of(name, tmp_path) == (FOLDER / f"{name}.txt").read_text()
