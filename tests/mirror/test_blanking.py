"""A checkpoint's copy lacks its credentials, and is the same in all else."""

import json
import os
from argparse import Namespace
from io import BytesIO
from zipfile import ZipFile

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import ckptd
from ckptd.model.errors import CkptdWarning
from ckptd.remote.blanking import patches_for
from ckptd.remote.transfer import patched
from tests import support
from tests.mirror.test_secrets import RANDOM, TOKEN, mirrored
from tests.support import SETTLED, backdate, save, save_directory


@pytest.mark.parametrize(
    ("text", "copied"),
    [
        ('{"hub_token": "a b\\"c", "n": 1}', '{"hub_token": "x xxxx", "n": 1}'),
        (f'{{"note": "see {TOKEN}", "n": 1}}', f'{{"note": "see {"x" * len(TOKEN)}", "n": 1}}'),
        ("password: correct horse\nlr: 0.1\n", "password: xxxxxxx xxxxx\nlr: 0.1\n"),
        ("password = 123456\n", "password = 111111\n"),
        ("-----BEGIN PRIVATE KEY-----\nab\ncd\n", "xxxxxxxxxx xxxxxxx xxxxxxxx\nxx\nxx\n"),
        ('{"home":"http://host","mail":"ada@host"}', None),
        (f'{{"generator": "{RANDOM}"}}', None),
        ('{\n  "f1_PASSWORD": 0.75,\n  "acc_secret": NaN,\n  "reset_password": 1e-05\n}', None),
        ("password: 2047\nreset_password: 0\nchange_password: LABEL_3\n", None),
        ('{"prompt": "I forgot my password: please help"}', None),
        ("run_name: sk-bert-base-uncased-lr2e-5-bs32-seed42\n", None),
        ('{"weight_map": {"embeddings.cls_token": "model-00001-of-00002.safetensors"}}', None),
    ],
)
def test_a_credential_is_overwritten_to_its_end_and_nothing_else_is(text, copied):
    assert blanked(text.encode()) == (copied or text).encode()


def blanked(data):
    """In chunks that cut through every credential."""
    patches = patches_for(BytesIO(data))
    return b"".join(patched(data[at : at + 7], at, patches) for at in range(0, len(data), 7))


SECRET = {"hub_token": TOKEN, "wandb_key": "0a1b" * 10, "db_password": "invented", "cmd": "a --api-key b9-c"}
HARMLESS = {
    "words": ["api_key", "h0rse", "password", "x-1"],
    "tags": {"password": "NOUN", "key": "N-2"},
    "intents": {"reset_password": "account_support", "API_KEY": "B-API_KEY", "credentials": ["train", "val"]},
    "hf_tokenizer_revision": "9fceb02d0ae598e95dc970b74767f19372d61af8",
    "cond_stage_key": "image-256",
    "rng": RANDOM,
}


@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}], ids=str
)
def test_settings_that_are_saved_with_the_weights_lose_their_credentials_and_nothing_else(options):
    file, weights = BytesIO(), torch.randn(5)
    # The pickle writes these names once, and refers to them the second time.
    state = {"flags": dict.fromkeys(SECRET, 1), "w": weights, "args": Namespace(**SECRET), **HARMLESS}
    torch.save(state, file, **options)
    copy = blanked(file.getvalue())
    loaded = torch.load(BytesIO(copy), weights_only=False)
    expected = {key: "x" * len(value) for key, value in SECRET.items()} | {"cmd": "a --api-key xxxx"}
    assert vars(loaded["args"]) == expected
    assert {key: loaded[key] for key in HARMLESS} == HARMLESS
    assert torch.equal(loaded["w"], weights)
    assert not copy.startswith(b"PK") or ZipFile(BytesIO(copy)).testzip() is None


def test_the_header_of_safetensors_loses_its_credentials(tmp_path):
    save_file({"cls_token": torch.ones(2)}, tmp_path / "a", {"hub_token": TOKEN, "format": "pt"})
    (tmp_path / "b").write_bytes(blanked((tmp_path / "a").read_bytes()))
    with safe_open(tmp_path / "b", "pt") as copy:
        assert copy.metadata() == {"hub_token": "x" * len(TOKEN), "format": "pt"}
        assert copy.get_tensor("cls_token").tolist() == [1, 1]


def test_a_checkpoint_of_one_file_is_mirrored_without_its_credentials_and_resumes(tmp_path):
    (run := tmp_path / "exp/a").mkdir(parents=True)
    for epoch in (1, 2):
        torch.save({"model": {"w": torch.randn(4, 4)}, "epoch": epoch, **SECRET}, run / f"epoch_{epoch}.pt")
    backdate(run, SETTLED)
    mirrored(tmp_path)
    stored = b"".join(each.read_bytes() for each in (tmp_path / "m").rglob("*") if each.is_file())
    assert not any(each.encode() in stored for each in SECRET.values())

    with pytest.warns(CkptdWarning, match="lacks the credentials in epoch_2.pt"):
        fetched = ckptd.fetch(tmp_path / "m/exp/a", tmp_path / "node/a")
    assert torch.equal(torch.load(fetched)["model"]["w"], torch.load(run / "epoch_2.pt")["model"]["w"])
    assert ckptd.latest(fetched.parent) == fetched
    assert "none damaged" in support.ckptd("verify", fetched.parent).stderr


def test_a_checkpoints_own_files_are_copied_without_their_credentials_and_still_load(tmp_path):
    checkpoint = save_directory(tmp_path / "exp/a", 1)
    (checkpoint / "config.json").write_text(json.dumps({"hidden_size": 2, "token": TOKEN}))
    (checkpoint / "token").write_text("invented")
    (checkpoint / "_sharding").write_text(f'{{"{RANDOM}": 1}}')
    torch.save({"hub_token": TOKEN, "lr": 0.1}, checkpoint / "training_args.bin")
    backdate(checkpoint, SETTLED)
    mirrored(tmp_path)
    assert "lacks the credentials in" in ckptd.plan(tmp_path / "exp").runs[0].warnings[-1]
    stored = b"".join(each.read_bytes() for each in (tmp_path / "m").rglob("*") if each.is_file())
    assert not any(each.encode() in stored for each in (TOKEN[:12], "invented"))

    with pytest.warns(CkptdWarning, match="config.json, checkpoint-1/token, checkpoint-1/training_args"):
        fetched = ckptd.fetch(tmp_path / "m/exp/a", tmp_path / "node/a")
    assert json.loads((fetched / "config.json").read_text())["hidden_size"] == 2
    assert RANDOM in (fetched / "_sharding").read_text()
    assert torch.load(fetched / "training_args.bin")["lr"] == 0.1
    assert ckptd.latest(fetched.parent) == fetched
    assert ckptd.fetch(tmp_path / "m/exp/a", checkpoint.parent) == checkpoint
    assert TOKEN in (checkpoint / "config.json").read_text()
    assert "none damaged" in support.ckptd("verify", checkpoint.parent).stderr


@pytest.mark.parametrize(
    "value",
    [
        ["train.py", "--api_key", RANDOM],
        ["WANDB.API_KEY", RANDOM],
        {"api_keys": [RANDOM]},
        {"api_keys": {"service": RANDOM}},
        {"service_api_key_2": RANDOM},
        {"auth": ("ada", RANDOM)},
        json.dumps({"args": json.dumps({"api_key": RANDOM, "lr": 0.1})}),
    ],
    ids=str,
)
def test_a_credential_in_a_list_or_a_nested_text_is_overwritten(value):
    torch.save(value, file := BytesIO())
    assert repr(torch.load(BytesIO(blanked(file.getvalue())))) == repr(value).replace(
        RANDOM, "x" * len(RANDOM)
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_is_mirrored_without_its_credentials_and_loads(tmp_path):
    import torch.distributed.checkpoint as dcp

    state = {"model": {"fc.weight": torch.randn(4, 4)}, "args": {"db_password": "invented", "name": "base"}}
    dcp.save(state, checkpoint_id=tmp_path / "exp/a/step_1")
    backdate(tmp_path / "exp/a", SETTLED)
    mirrored(tmp_path)
    with pytest.warns(CkptdWarning, match="lacks the credentials in step_1/__0_0.distcp:"):
        fetched = ckptd.fetch(tmp_path / "m/exp/a", tmp_path / "node/a")
    loaded = {"model": {"fc.weight": torch.zeros(4, 4)}, "args": dict.fromkeys(state["args"], "")}
    dcp.load(loaded, checkpoint_id=fetched)
    assert loaded["args"] == {"db_password": "xxxxxxxx", "name": "base"}
    assert torch.equal(loaded["model"]["fc.weight"], state["model"]["fc.weight"])


def test_an_export_has_no_credential_in_its_header(tmp_path):
    save_file({"fc.weight": torch.ones(2, 2)}, tmp_path / "in.safetensors", {"hub_token": TOKEN, "note": "a"})
    assert (
        support.ckptd("export", tmp_path / "in.safetensors", "-o", tmp_path / "out.safetensors").returncode
        == 0
    )
    with safe_open(tmp_path / "out.safetensors", "pt") as export:
        assert export.metadata() == {"format": "pt", "hub_token": "x" * len(TOKEN), "note": "a"}


def test_a_table_in_a_checkpoint_is_mirrored_with_it_though_a_removal_leaves_it(tmp_path):
    save(tmp_path / "exp/a/epoch_1/model.pt", 1)
    for name in ("labels.csv", "curve.png"):
        (tmp_path / "exp/a/epoch_1" / name).write_text("0,cat\n")
    backdate(tmp_path / "exp/a", SETTLED)
    mirrored(tmp_path)
    assert sorted(os.listdir(ckptd.fetch(tmp_path / "m/exp/a", tmp_path / "node/a"))) == [
        "labels.csv",
        "model.pt",
    ]
