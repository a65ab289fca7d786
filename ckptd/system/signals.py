"""The signals with which a scheduler or a user warns or stops a job."""

import signal

JOB_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
