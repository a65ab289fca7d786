"""Config files for the daemons under test."""

import json
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
# Retention that needs no worker, and so no import of torch.
LIGHT = 'verify = "structure"\naverage = []'


def watch_table(path="exp", max_save=2, more=LIGHT):
    return f"[[watch]]\npath = {json.dumps(str(path))}\nrotates = false\nkeep.max_save = {max_save}\n{more}\n"


def write_config(directory, *tables):
    file = Path(directory, "config.toml")
    file.write_text("\n".join(tables))
    return file
