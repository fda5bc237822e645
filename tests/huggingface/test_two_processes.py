import os
import subprocess
import sys

import pytest

from tests.distributed.ranks import LOOPBACK
from tests.support import ROOT


@pytest.mark.slow  # three new interpreters
def test_two_processes_under_torchrun(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*launcher, "--nproc-per-node", "2", "-m", "tests.huggingface.two_processes", tmp_path]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert len(list(tmp_path.glob("rank-*-agrees"))) == 2
