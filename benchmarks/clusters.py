"""What a submitted run survives on separate hosts, with Ray's default settings and S3 as the only shared storage.

    python -m benchmarks.clusters [--outage SECONDS]

It unplugs a host, stops the S3 server, drains a host and restarts the head. It prints what each cost, and exits with 1
unless every step was logged once, with the loss of one machine. The run is in float64, since in float32 rounding errors
grow from step to step, and could hide a fault.
"""

import argparse
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

from benchmarks._common import tiny_encoder
from tests.rigs.host_cluster import Site, largest_gap, last_step, paced_job, seconds_to_recover, train_on
from tests.rigs.hosts import network
from tests.rigs.local_cluster import ROOT

_SMALL_MICRO_BATCHES = {"train.max_tokens": 80}
_TOLERANCE = 1e-9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--outage", type=float, default=120)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, network() as hosts:
        site = Site(hosts, tiny_encoder(Path(scratch)), ROOT / "jobs/example/validation.jsonl")
        shutil.copyfile(Path(__file__).with_name("float64.py"), site.laptop.home / "float64.py")
        # The fused optimizer takes the factor that clips only in float32.
        job = paced_job(site, {"task": "float64:Float64Task", "task_options.seconds": 0.3, "train.clip_norm": None})
        run = site.submit(job)
        train_on(run, 15)
        print(f"unplugged host: {seconds_to_recover(run, site.workers.popitem()[1].unplug):.0f} s", flush=True)
        site.add_worker()
        run.wait_for("Going on from step", after="room for more workers")
        train_on(run, 5)

        before = last_step(run)
        site.s3.stop()
        time.sleep(options.outage)
        print(
            f"S3 stopped for {options.outage:g} s: {last_step(run) - before} steps were trained meanwhile", flush=True
        )
        site.s3.start()
        run.wait_for("The storage answers again")

        seconds = seconds_to_recover(run, lambda: site.drain(site.workers.popitem()[1]))
        steps = re.findall(r"^step (\d+)/", run.output.partition("room for more workers")[2], re.MULTILINE)
        print(f"drained host: {seconds:.0f} s, and {len(steps) - len(set(steps))} steps trained twice", flush=True)

        train_on(run, 15)
        site.restart_head()
        run = site.submit(job)
        train_on(run, 1)
        print("restarted head:", *re.findall("Going on from.*", run.output), flush=True)
        site.laptop.raytrain("stop", site.uri(job.name)).finished()
        found = site.losses(job)
        steps, in_float64 = found[-1][0], {"task": "benchmarks.float64:Float64Task", "task_options": {}}
        rounding = largest_gap(*(site.losses_alone(job, steps, each) for each in ({}, _SMALL_MICRO_BATCHES)))
        gap = largest_gap(found, site.losses_alone(job, steps, in_float64))
        print(f"{steps} steps: the losses are within {gap:.1e} of one machine's")
        print(f"in float32, other micro-batches on one machine move them by {rounding:.1e}")
    sys.exit(gap > _TOLERANCE)


if __name__ == "__main__":
    main()
