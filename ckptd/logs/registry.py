"""The log formats. A new one is a module, and one line here. The first that recognises a file reads it."""

from ckptd.logs import json_document, json_lines, named, npy, numbers, pattern, returnn, table
from ckptd.logs.reader import Head, LogReader
from ckptd.logs.text.lines import FreeText
from ckptd.logs.trackers import mlflow, tensorboard, wandb

FORMATS = (
    pattern.recognise,
    tensorboard.recognise,
    wandb.recognise,
    mlflow.recognise,
    npy.recognise,
    returnn.recognise,
    json_document.recognise,
    json_lines.recognise,
    table.recognise,
    named.recognise,
    numbers.recognise,
)


def reader_for(head: Head) -> LogReader:
    return next(filter(None, (recognise(head) for recognise in FORMATS)), None) or FreeText(head)
