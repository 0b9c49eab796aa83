"""Two torchrun hosts in network namespaces: one is killed, then cut off, and the run still ends as an unbroken one.

sudo python benchmarks/hosts.py    # needs Linux and iproute2
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from faults import PLAN, finish, outcome, wait_for_step

from maskwright.api.demo import write_scenes

HOSTS = [f"maskwright-{os.getpid()}-{number}" for number in range(2)]


def ip(line: str) -> None:
    subprocess.run(["ip", *line.split()], check=True)


def connect() -> None:
    for host in HOSTS:
        ip(f"netns add {host}")
    ip(f"-n {HOSTS[0]} link add wire type veth peer name wire netns {HOSTS[1]}")
    for number, host in enumerate(HOSTS):
        for line in (f"address add 10.77.0.{number + 1}/24 dev wire", "link set wire up", "link set lo up"):
            ip(f"-n {host} {line}")


def launch(work: Path, run: Path) -> list[subprocess.Popen]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=10.77.0.1"]
    train = ["-m", "maskwright", "train", f"{work}/data/val", "--plan", f"{work}/plan.json", "--out", str(run)]
    return [
        subprocess.Popen(
            ["ip", "netns", "exec", host, *torchrun, f"--node-rank={number}", *train],
            env={**os.environ, "GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1", "RES_OPTIONS": "attempts:0"},
            stderr=subprocess.PIPE,
            text=True,
        )
        for number, host in enumerate(HOSTS)
    ]


def kill(job: subprocess.Popen) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in [*psutil.Process(job.pid).children(recursive=True), job]:
            process.kill()
    job.communicate()


def main(work: Path) -> None:
    write_scenes(work / "data")
    PLAN.save(work / "plan.json")
    for job in launch(work, work / "unbroken"):
        finish(job)
    run = work / "broken"
    for step, fault in ((12, "killed"), (28, "cut off")):
        first, second = launch(work, run)
        wait_for_step(first, run, step)
        started = time.monotonic()
        if fault == "cut off":
            ip(f"-n {HOSTS[1]} link set wire down")
        kill(second)
        said = [line for line in first.communicate(timeout=120)[1].splitlines() if line.startswith("maskwright:")]
        print(
            f"One host {fault}: the other exits with {first.returncode} after {time.monotonic() - started:.0f} s. {said}"
        )
        ip(f"-n {HOSTS[1]} link set wire up")
    for job in launch(work, run):
        finish(job)
    if outcome(run) != outcome(work / "unbroken"):
        raise SystemExit("The restarted run differs from the unbroken one.")
    print("The restarted run has the unbroken run's weights and log.")


if __name__ == "__main__":
    try:
        connect()
        with tempfile.TemporaryDirectory() as temporary:
            main(Path(temporary))
    finally:
        for host in HOSTS:
            subprocess.run(["ip", "netns", "delete", host], check=False)
