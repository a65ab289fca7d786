"""The examples at the end of each `--help`, by command."""

_EXAMPLES = {
    "": """
        ckptd du exp                                      # where did the room go?
        ckptd plan exp --max-save 3 --best-by val_loss    # see what would go
        ckptd watch exp --max-save 3 --best-by val_loss   # do it, as runs save
        ckptd history exp/run1                            # where did it go?
        ckptd average exp/run1 --last 5 -o avg.pt         # one average, now
    """,
    "du": """
        ckptd du exp                    # and what three usual policies free
        ckptd du exp --max-save 3 --best-by val_loss -n 30
    """,
    "prune": """
        ckptd prune exp --max-save 3 --best-by val_loss
        ckptd prune exp --idle-for 30d --optimizer-last 0 --torn --now --yes
    """,
    "watch": """
        ckptd watch exp                  # remove nothing, average the last 5
        ckptd watch exp --max-save 3 --best-by val_loss
        ckptd watch exp --keep-last 2 --keep-every 10000 --average last:5
        ckptd watch -c config.toml --once   # for cron, or a job's epilogue
    """,
    "run": """
        ckptd run exp --max-save 3 --best-by val_loss -- python train.py
        ckptd run exp --mirror s3://bucket/lab -- ./train --resume {resume}
    """,
    "plan": """
        ckptd plan exp --max-save 3 --best-by val_loss
        ckptd plan exp/run1 --best-by bleu:max --max-save 5 --plot bleu.png
        ckptd plan -c config.toml --json
    """,
    "status": """
        ckptd status exp
        ckptd status -c config.toml --json
    """,
    "history": """
        ckptd history exp/run1
        ckptd history exp/run1/epoch_7.pt
    """,
    "verify": """
        ckptd verify exp                    # every checkpoint below exp
        ckptd verify exp/run1/epoch_7.pt
        ckptd verify s3://bucket/lab/exp    # the mirror's copies
    """,
    "export": """
        ckptd export exp/run1/epoch_7.pt -o model.safetensors
        ckptd export exp/run1 --best val_loss --dtype bfloat16 -o model
    """,
    "average": """
        ckptd average a.pt b.pt c.pt -o avg.pt
        ckptd average exp/run1 --last 5 -o avg.pt
        ckptd average exp/run1 --best 3 --by val_loss -o avg.pt
        ckptd average exp/run1 --last 10 --weights ema --decay 0.9 -o avg.pt
    """,
    "top": """
        ckptd top exp --by val_loss -n 10
        ckptd top exp/sweep1 exp/sweep2 --by bleu:max --json
    """,
    "eval": """
        ckptd eval exp/run1 -- python eval.py {checkpoint}
        ckptd eval exp --by bleu --average last:5 -- ./bleu.sh {checkpoint}
    """,
    "best": """
        ckptd best exp/run1 --by val_loss
        ckptd best exp --by val_loss --include-averages   # of all the runs
        ckptd best exp/gan --by fid:min --series G
    """,
    "latest": """
        python train.py --resume "$(ckptd latest exp/run1)"
        python test.py "$(ckptd latest exp/run1 --average last5)"
    """,
    "fetch": """
        ckptd fetch s3://bucket/lab/exp/run1 exp/run1 --missing-ok   # to resume
        ckptd fetch s3://bucket/lab/exp/run1 models --best val_loss
        ckptd fetch s3://bucket/lab --list
    """,
    "pin": """
        ckptd pin exp/run1/epoch_7.pt
        ckptd pin exp/run1/last.ckpt           # a snapshot of it as it is now
        ckptd pin exp/run1/averaged/last5.pt   # a copy of the average
    """,
    "unpin": """
        ckptd unpin exp/run1/epoch_7.pt   # one checkpoint
        ckptd unpin exp/run1              # all of a run's
        ckptd unpin --restored exp/run1   # those that a restore has pinned
    """,
    "trash": """
        ckptd trash list exp
        ckptd trash restore exp/run1/epoch_7.pt
    """,
    "trash list": """
        ckptd trash list exp
        ckptd trash list exp/run1 --json
    """,
    "trash restore": """
        ckptd trash restore exp/run1/epoch_7.pt   # one checkpoint
        ckptd trash restore exp/run1              # all of a run's
    """,
    "trash empty": "ckptd trash empty exp",
    "init": """
        ckptd init exp
        ckptd init exp --print
        ckptd init exp --max-save 3 --best-by val_loss
    """,
    "check": """
        ckptd check -c config.toml
        ckptd check exp                  # each ckptd.toml in and below exp
        ckptd check --schema > ckptd.schema.json
    """,
    "completion": """
        eval "$(ckptd completion bash)"   # ~/.bashrc
        eval "$(ckptd completion zsh)"    # ~/.zshrc, after compinit
        ckptd completion fish | source    # ~/.config/fish/config.fish
    """,
    "compat": """
        ckptd compat espnet --backend pytorch --snapshots snapshot.ep.* --out avg
        ckptd compat t2t --checkpoints=ckpt-1,ckpt-2 --output_path=avg.ckpt
    """,
    "compat t2t": "ckptd compat t2t --prefix=exp/ --num_last_checkpoints=5 --output_path=avg",
}


def epilog(command: str) -> str | None:
    """click leaves a paragraph that starts with a backspace as it is."""
    lines = [f"  {line.strip()}" for line in _EXAMPLES.get(command, "").strip().splitlines()]
    return "\n".join(["\b", "Examples:", *lines]) if lines else None
