"""`make test-matrix`: a smoke test in a new environment for each TensorFlow and Python we claim.

Arguments such as 3.12:2.19 choose other pairs. A Python is found on the PATH, or through uv.
"""

import concurrent.futures
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAIRS = [
    "3.10:2.15",
    *(f"3.11:2.{minor}" for minor in (16, 18)),
    *(f"3.12:2.{minor}" for minor in (17, 19, 20)),
    "3.11:2.21",
    "3.10:2.22",
    "3.13:2.22",
]


def smoke_test(pair):
    python, tensorflow = pair.split(":")
    uv = [sys.executable, "-m", "uv", "--quiet", "--no-config"]
    with tempfile.TemporaryDirectory() as folder:
        program = f"{folder}/venv/bin/python"
        wanted = [f"tensorflow=={tensorflow}.*", f"tf-keras=={tensorflow}.*", "scikit-learn", WHEEL]
        for command in (
            [*uv, "venv", f"--python={python}", "venv"],
            [*uv, "pip", "install", f"--python={program}", *wanted],
            [program, ROOT / "tests/smoke.py"],
        ):
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if done.returncode:
                print(f"Python {python}, TensorFlow {tensorflow}: FAILED\n{done.stderr[-3000:]}")
                return False
    print(f"{done.stdout.splitlines()[-1]}: passed", flush=True)
    return True


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as dist, concurrent.futures.ThreadPoolExecutor(2) as pool:
        build = [sys.executable, "-m", "build", "--outdir", dist, ROOT]
        subprocess.run(build, check=True, capture_output=True)
        (WHEEL,) = Path(dist).glob("*.whl")
        sys.exit(not all([*pool.map(smoke_test, sys.argv[1:] or PAIRS)]))
