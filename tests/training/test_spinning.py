import os
import subprocess
import sys

import pytest

from raytrain.training.spinning import is_crowded

pytestmark = pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs two cores")

_SPUN = """
import time, torch
from raytrain.training.spinning import spinning_briefly

def spun():
    "The CPU time of the other threads, while this one sleeps between small operators."
    before = time.process_time() - time.thread_time()
    for _ in range(20):
        values.add_(1)
        time.sleep(0.02)
    return time.process_time() - time.thread_time() - before

torch.set_num_threads(2)
values = torch.zeros(100_000)
with spinning_briefly():
    briefly = spun()
time.sleep(0.2)
print(briefly, spun())
"""


@pytest.mark.slow
def test_torchs_openmp_spins_briefly_only_while_there_is_an_idle_team():
    settings = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    done = subprocess.run([sys.executable, "-c", _SPUN], env=settings, check=True, capture_output=True)
    briefly, afterwards = map(float, done.stdout.split())
    assert briefly < afterwards / 2


def test_a_machine_is_crowded_only_if_others_take_more_than_the_spare_cores():
    with subprocess.Popen([sys.executable, "-Sc", "while True: pass"]) as busy:
        try:
            assert any(is_crowded(len(os.sched_getaffinity(0))) for _ in range(10))
            assert not is_crowded(0)
        finally:
            busy.kill()
