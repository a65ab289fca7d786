"""An evaluation command: it prints the validation loss of the checkpoint or average that it is given."""

import sys

import task
import torch

if __name__ == "__main__":
    model = task.network()
    model.load_state_dict(torch.load(sys.argv[1])["model"])
    print(task.validate(model))
