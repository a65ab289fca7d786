"""The kinds of job. A new one is a module, and one line here."""

from typing import Any

from ckptd.jobs import archive, average, capture, evaluate, slim, snapshot, upload, verify
from ckptd.jobs.protocol import JobKind
from ckptd.model import jobs

KINDS: dict[type[jobs.Job], JobKind[Any]] = {
    jobs.Verify: verify.VerifyKind(),
    jobs.Capture: capture.CaptureKind(),
    jobs.Snapshot: snapshot.SnapshotKind(),
    jobs.Evaluate: evaluate.EvaluateKind(),
    jobs.EvaluateAverage: evaluate.EvaluateAverageKind(),
    jobs.Combine: average.AverageKind(),
    jobs.Slim: slim.SlimKind(),
    jobs.Archive: archive.ArchiveKind(),
    jobs.Upload: upload.UploadKind(),
}
