"""An `evaluate` command: it prints the validation scores of one checkpoint or average as a JSON object.

[[watch]]
path = "exp"
evaluate = ["python", "examples/evaluate.py", "{checkpoint}"]
"""

import argparse
import json

import digits

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Score a digits model on the validation split.")
    parser.add_argument("checkpoint")
    loss, accuracy = digits.score(digits.load(parser.parse_args().checkpoint), digits.split("validation"))
    print(json.dumps({"val_loss": loss, "val_acc": accuracy}))
