"""The `gloc` command, run in this process."""

import io
from contextlib import redirect_stdout
from unittest.mock import patch

import pytest

from transformers_gloc import cli


def gloc(*arguments, fails=False):
    """Its output or, if it `fails`, the message that it exits with."""
    argv = ["gloc", *map(str, arguments)]
    with patch("sys.argv", argv), redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit) as exit_:
        cli.main()
    assert bool(exit_.value.code) == fails, exit_.value.code
    return exit_.value.code if fails else output.getvalue()
