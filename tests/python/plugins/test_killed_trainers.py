"""Trainers that are killed while they save. TENSORKEEP_KILLS says how often."""

import os
import subprocess
import sys

import pytest
import transformers

from support import HERE, child_environment, pretrained

pytestmark = pytest.mark.long


@pytest.mark.parametrize("where", ["folder", "s3"])
@pytest.mark.parametrize("host", ["trainer", "lightning"])
def test_it_ends_with_the_weights_of_an_unbroken_run(host, where, tmp_path, request):
    pretrained(transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2")
    command = [sys.executable, HERE / "killed_jobs.py", host, tmp_path]
    command.append(os.environ.get("TENSORKEEP_KILLS", "2"))
    environment = child_environment()
    if where == "s3":
        command.append(request.getfixturevalue("url"))
        environment |= request.getfixturevalue("s3").environment
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    assert (tmp_path / "killed.digest").read_text() == (tmp_path / "unbroken.digest").read_text()
