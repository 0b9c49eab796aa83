"""ONNX Runtime alone against `predict`; and the server's rate, memory and answers to bad requests, on loopback.

python benchmarks/deploying.py DATA [agreement|rate|soak|schema]
`schema` needs Schemathesis, whose command must be on the PATH.
"""

import io
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import httpx
import numpy as np
import onnxruntime
import psutil
from PIL import Image
from servers import running
from sets import SETS, stage_images

import maskwright

CLIENTS = 8
REQUESTS = 5000


@cache
def trained(name: str, model: str, data: Path, work: Path) -> tuple[Path, list[Path]]:
    """A short run, and the set's test images."""
    chosen, run = SETS[name], work / f"{name}-{model}"
    training, test = chosen.link(data, work)
    maskwright.train(training, out=run, model=model, time="30s", ignore=chosen.ignore, score=False)
    return run, sorted(stage_images(test, work / f"{name}-images").rglob("*.jpg"))


def agreement(data: Path, work: Path) -> None:
    for name in ("auto", "tiny", "compact"):
        run, images = trained("dubai", name, data, work)
        session = onnxruntime.InferenceSession(maskwright.export(run, out=work / f"{name}.onnx").file)
        batches = (np.asarray(Image.open(path), np.float32).transpose(2, 0, 1)[None] for path in images)
        masks = [session.run(["logits"], {"pixels": pixels})[0][0].argmax(0) for pixels in batches]
        model = maskwright.load(run)
        same = [(mask == model.predict(path, indices=True)).ravel() for mask, path in zip(masks, images, strict=True)]
        print(f"{name}: {np.concatenate(same).mean():.5%} of pixels", flush=True)


def statuses(address: str, uploads: list[bytes]) -> Counter[int]:
    with httpx.Client(base_url=address, timeout=300) as client, ThreadPoolExecutor(CLIENTS) as pool:
        return Counter(pool.map(lambda upload: client.post("/predict", files={"image": upload}).status_code, uploads))


def rate(data: Path, work: Path) -> None:
    """`predict` runs in this process, so its rate has no time for starting up. The clients share the same cores."""
    for name, number in (("auto", 24), ("tiny", 233)):
        run, images = trained("camvid", name, data, work)
        images = images[:number]
        uploads, ours, theirs = [path.read_bytes() for path in images], [], []
        with running("serve", run, "--port", 0) as server:
            statuses(server.address, uploads[:3])
            for _ in range(2):
                started = time.monotonic()
                maskwright.predict(run, images[:1], out=work / "masks", overwrite=True)
                loaded = time.monotonic()
                maskwright.predict(run, images, out=work / "masks", overwrite=True)
                predicted = time.monotonic()
                assert statuses(server.address, uploads) == {200: number}
                theirs.append((number - 1) / ((predicted - loaded) - (loaded - started)))
                ours.append(number / (time.monotonic() - predicted))
        print(
            f"{name}: {np.mean(ours):.2f} images a second against {np.mean(theirs):.2f}: {np.mean(ours) / np.mean(theirs):.0%}",
            flush=True,
        )


def spoiled(upload: bytes, rng: np.random.Generator) -> bytes:
    """Cut short, overwritten in places, or random."""
    values = np.frombuffer(upload, np.uint8).copy()
    values[rng.integers(min(len(values), 400), size=8)] = rng.integers(256, size=8)
    return [upload[: rng.integers(len(upload))], values.tobytes(), rng.bytes(500)][rng.integers(3)]


def soak(data: Path, work: Path) -> None:
    run, images = trained("camvid", "tiny", data, work)
    rng, good = np.random.default_rng(0), []
    for path in images[:100]:
        stream = io.BytesIO()
        Image.open(path).crop((0, 0, *rng.integers(40, 200, 2))).save(stream, rng.choice(["PNG", "JPEG", "TIFF"]))
        good.append(stream.getvalue())
    uploads = [
        spoiled(good[at], rng) if turn % 10 == 0 else good[at]
        for turn, at in enumerate(rng.integers(100, size=REQUESTS))
    ]
    total, memory = Counter(), []
    with running("serve", run, "--port", 0) as server:
        for start in range(0, REQUESTS, 1000):
            total += statuses(server.address, uploads[start : start + 1000])
            memory.append(round(psutil.Process(server.process.pid).memory_info().rss / 1e6))
    print(f"Statuses {dict(total)}; MB after each thousand: {memory}", flush=True)


def schema(data: Path, work: Path) -> None:
    """With all checks. Random bytes fit the schema of an upload and are no image, so 422 is a right answer to them."""
    (work / "schemathesis.toml").write_text('[checks.positive_data_acceptance]\nexpected-statuses = ["2xx", "422"]\n')
    run, _ = trained("camvid", "tiny", data, work)
    with running("serve", run, "--port", 0) as server:
        subprocess.run(["schemathesis", "run", f"{server.address}openapi.json", "--checks", "all"], cwd=work)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for job in (agreement, rate, soak, schema):
            if job.__name__ in (sys.argv[2:] or [job.__name__]):
                job(Path(sys.argv[1]), Path(temporary))
