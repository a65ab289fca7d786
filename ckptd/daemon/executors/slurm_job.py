"""The two programs of a Slurm job: with no argument this submits one, and with a digest it is the job.

A run may be writable by others, and its path may hold anything. So the job's script names no path, nothing
is pickled, and the job acts only on the order whose digest the controller holds in that script.
"""

import hashlib
import os
import shlex
import sys
from pathlib import Path

from ckptd.config.daemon import SbatchOptions
from ckptd.jobs import worker
from ckptd.model.errors import CkptdError, explained
from ckptd.model.jobs import Order, Outcome
from ckptd.model.stored import Stored
from ckptd.store import records
from ckptd.store.directory import Directory

# Inside the job's staging directory.
REQUEST = "request.json"
RESULT = "result.json"
LOG = "slurm.log"
# Starts the line that says why a job was not submitted.
REFUSED = "refused: "


class Request(Stored, frozen=True, kw_only=True):
    order: Order
    options: SbatchOptions


class Result(Stored, frozen=True, kw_only=True):
    outcome: Outcome


def submit(data: bytes) -> str:
    """Returns the job's id. It changes directory and may hang, so it needs a process of its own."""
    import submitit

    request = records.decode(data, Request, Path(REQUEST))
    order = request.order
    with (
        Directory.open(Path(order.job.run), root=Path(order.root)) as run,
        run.child(order.staging) as staging,
    ):
        staging.write(REQUEST, data)
        # sbatch hands its working directory on to the job.
        os.fchdir(staging.fd)
    executor = submitit.SlurmExecutor("/proc/self/cwd")
    options = {
        "job-name": f"ckptd-{order.job.kind}",
        "cpus-per-task": order.threads,
        "ntasks": 1,
        **request.options,
        # Slurm would read the run's path as a pattern, so the script opens the log itself.
        "output": os.devnull,
        # The daemon retries, with a plan and a staging directory that are fresh.
        "no-requeue": True,
    }
    executor.update_parameters(
        # Slurm starts a job in /tmp if it cannot enter its directory. -C writes through no planted link.
        setup=[f"test -f {REQUEST} || exit", "set -C", f"exec > {LOG} 2>&1"],
        use_srun=False,
        stderr_to_stdout=True,
        # Each of submitit's defaults is replaced or left out.
        **dict.fromkeys(("job_name", "time", "wckey")),
        additional_parameters={name: value for name, value in options.items() if value is not False},
    )
    # -P, or Python would import from the working directory.
    command = shlex.join([sys.executable, "-Pm", __spec__.name, hashlib.sha256(data).hexdigest()])
    try:
        # `submit` would have the job load a pickle from the run.
        return executor._submit_command(f"exec {command}").job_id
    except RuntimeError as error:
        lines = (line.removeprefix("sbatch: ").removeprefix("error: ") for line in str(error).splitlines())
        raise CkptdError("; ".join(lines)) from None


def perform(digest: str) -> None:
    with Directory.open(Path(".")) as staging:
        data = staging.read(REQUEST, records.MAX_RECORD_BYTES) or b""
        if hashlib.sha256(data).hexdigest() != digest:
            raise CkptdError(f"{REQUEST} is not the one that was submitted")
        outcome = worker.perform(records.decode(data, Request, Path(REQUEST)).order)
        records.write(staging, RESULT, Result(outcome=outcome))


if __name__ == "__main__":
    try:
        if sys.argv[1:]:
            perform(sys.argv[1])
        else:
            print(submit(sys.stdin.buffer.read()))
    except (OSError, CkptdError) as failure:
        sys.exit(REFUSED + explained(failure))
