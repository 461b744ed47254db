import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[3] / "examples" / "train_dlrm.py"


def test_the_dlrm_learns_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    result = subprocess.run([*torchrun, "--nproc-per-node=2", EXAMPLE], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert losses[0] > 0.65 > 0.45 > losses[-1]
