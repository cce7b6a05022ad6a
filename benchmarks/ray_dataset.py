"""What a Ray Dataset costs the driver, when it is prepared on two other hosts with S3 as the only shared storage.

    python -m benchmarks.ray_dataset [--rows 200000 2000000]

Each size gets a driver of its own, which calls `raytrain.check` on the head. The traffic is all that the head received.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks._common import tiny_encoder
from tests.rigs.host_cluster import Site
from tests.rigs.hosts import network
from tests.rigs.local_cluster import ROOT

_DRIVER = """
import resource, sys, time
import psutil, ray, raytrain

def rows(batch):
    ids = batch["id"].tolist()
    return {"text": [f"parcel {each} has not come yet" for each in ids], "label": ["abc"[each % 3] for each in ids]}

ray.init()
began, received = time.monotonic(), psutil.net_io_counters(pernic=True)["eth0"].bytes_recv
found = raytrain.check("job.yaml", train=ray.data.range(int(sys.argv[1]), override_num_blocks=40).map_batches(rows))
received = psutil.net_io_counters(pernic=True)["eth0"].bytes_recv - received
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
count, seconds = found["data"]["train"]["rows"], time.monotonic() - began
print(f"| {count:,} | {seconds:.0f} | {peak / 1e6:.0f} | {received / 1e6:.1f} |")
"""


def measure(site: Site, sizes: list[int]) -> None:
    shutil.copytree(site.laptop.home / "encoder", site.head.home / "encoder")
    job = site.job({"task": "classification", "extraction": {}})
    (site.head.home / "job.yaml").write_text(job.to_yaml())
    print("| Rows | Seconds | Driver's peak, MB | Head's traffic, MB |\n|---|---|---|---|")
    for rows in sizes:
        driver = site.head.run(sys.executable, "-c", _DRIVER, rows, RAY_ADDRESS="auto")
        driver.process.wait()
        print(*(line for line in driver.finished().splitlines() if line.startswith("| ")), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[200_000, 2_000_000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, network() as hosts:
        measure(Site(hosts, tiny_encoder(Path(scratch)), ROOT / "jobs/example/validation.jsonl"), options.rows)
