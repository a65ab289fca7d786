"""No secret leaves a run, and nothing that ckptd writes is readable by more people than its source."""

import json
import os
import stat
import subprocess

import pytest

import ckptd
from ckptd.model.errors import CkptdWarning
from ckptd.system.acl import readers_of
from ckptd.system.secrets import why_private
from tests.inprocess import reconcile
from tests.support import SETTLED, backdate, beside, home_of, make_run, save, save_directory

TOKEN = "hf_" + "aB" * 17
RANDOM = "x7Kq2mPz9TbW4nRd8LcVyH3f"


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize(
    "text",
    [
        "lr: 0.1\nwandb_key: 0123456789abcdef0123456789abcdef01234567\n",
        '{"hub_token": "not-real"}',
        '{"neptune": {"apiToken": "made-up-1"}}',
        '{"username": "me", "key": "9f86d081884c7d659a2feaa0c55ad015"}',
        "password = 123456\n",
        "password: '#hunter2'\n",
        "AWS_SECRET_ACCESS_KEY=made/up\n",
        "python train.py --comet-key 8sJ2kd93LqP0aa71 --lr 3\n",
        "Namespace(lr=0.1, hf_token='invented')\n",
        "storage: postgresql://lab:invented@localhost/optuna\n",
        f"notes: see {TOKEN}\n",
        "-----BEGIN OPENSSH PRIVATE KEY-----\n",
        '{"argv": ["train.py", "--hub-token", "invented"]}',
        "args:\n  - --wandb-key\n  - 0123456789abcdef0123456789abcdef01234567\n",
        '{"env": [{"name": "API_TOKEN", "value": "invented"}]}',
        "env:\n- name: DB_PASSWORD\n  value: invented\n",
        "password: >-\n  invented\n",
        "password:\n  invented\n",
        "notify: https://hooks.chat.invalid/services/T0/B0/XXXXXXXXXXXXXXXXXXXXXXXX\n",
        f'{{"t": "{RANDOM}"}}',
    ],
)
def test_a_credential_is_found_however_it_is_written(tmp_path, text):
    (tmp_path / "settings.yaml").write_text(text)
    assert why_private(tmp_path / "settings.yaml") == "it holds a credential"


@pytest.mark.parametrize(
    "text",
    [
        '{"eos_token": "</s>", "unk_token": "[UNK]", "pad_token": "PAD", "eos_token_id": 2}',
        '{"secret": 3200, "password": 20786, "Ġtoken": 11241, "api_key": 5}',
        '{"hub_token": "<HUB_TOKEN>", "push_to_hub_token": null, "use_auth_token": true}',
        "api_key: ${oc.env:WANDB_API_KEY}\nmonitor_key: val/top1\nfirst_stage_key: jpg\npassword: ''\n",
        "step 3 ms/token: 12.5 loss per token: 0.31 the secret sauce\n",
        "tracking_uri: http://localhost:5000/a@b\n",
        "git: 9fceb02d0ae598e95dc970b74767f19372d61af8\nrun: 123e4567-e89b-12d3-a456-426614174000\n",
        f"run_id: {RANDOM}\noutput_dir: /data/runs/{RANDOM}\n",
        '{"architectures": ["Wav2Vec2ForPreTraining", "Qwen2VLForConditionalGeneration"]}',
        f'{{"serialized": "{RANDOM * 20}"}}',
        "password:\nlr: 0.1\ncredentials:\n  file: keys\n",
        '{"argv": ["--use-auth-token", "--lr", "3"], "words": ["password", "horse"]}',
    ],
)
def test_ordinary_settings_and_vocabularies_hold_none(tmp_path, text):
    (tmp_path / "settings.json").write_text(text)
    assert why_private(tmp_path / "settings.json") is None


def project(tmp_path):
    run = make_run(tmp_path / "exp/a", [1, 2], [0.2, 0.1])
    save(run / "best.pt", 1).chmod(0o600)
    files = {
        ".env": "RESUME=ckpt_2.pt\n",
        ".hydra/config.yaml": "lr: 0.1\n",
        "args.json": json.dumps({"token": TOKEN}),
        "hparams.yaml": "lr: 0.1\n",
        "id_rsa": "-----BEGIN PRIVATE KEY-----\n",
        "latest": "ckpt_2.pt\n",
        "mine.yaml": "lr: 0.1\n",
        "notes.txt": "ckpt_2.pt\nlog in with hunter2\n",
        "src/train.py": "print(1)\n",
        "src/keys.py": f"KEY = {TOKEN!r}\n",
        "token.json": '{"t": "invented"}',
        "vocab.txt": f"a\n{RANDOM}\n",
    }
    for name, text in files.items():
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text(text)
    (run / "mine.yaml").chmod(0o600)
    return run


def mirrored(tmp_path, more=""):
    reconcile(tmp_path / "exp", f"average = []\nmirror.to = {str(tmp_path / 'm')!r}\n{more}")
    top = tmp_path / "m/exp/a"
    found = {str(each.relative_to(top)) for each in top.rglob("*") if each.is_file()}
    return {name for name in found if not name.startswith((".ckptd", "ckpt_"))}


USUAL = {".hydra/config.yaml", "best.pt", "hparams.yaml", "latest", "log.csv", "vocab.txt"}


def test_the_mirror_takes_logs_pointers_and_settings_that_are_not_private(tmp_path):
    project(tmp_path)
    assert mirrored(tmp_path) == USUAL
    [run] = ckptd.plan(tmp_path / "exp").runs
    assert set(run.mirror.files) == USUAL - {"best.pt"}
    assert {path: why for path, why in run.mirror.left_out.items() if "include adds" not in why} == {
        ".env": "it is hidden",
        "args.json": "it holds a credential",
        "mine.yaml": "it is more private than its directory",
        "notes.txt": "it holds more than the name of a checkpoint",
        "token.json": "its name says that it holds credentials",
    }


def test_a_checkpoint_goes_whole_but_for_a_hidden_file_with_a_credential(tmp_path):
    checkpoint = save_directory(tmp_path / "exp/a", 1)
    (checkpoint / ".env").write_text(f"HF_TOKEN={TOKEN}\n")
    (checkpoint / ".committed").write_text("rank 0\n")
    backdate(checkpoint, SETTLED)
    names = {".committed", "config.json", "model.safetensors", "trainer_state.json"}
    assert mirrored(tmp_path) == {f"checkpoint-1/{name}" for name in names}
    assert ckptd.plan(tmp_path / "exp").runs[0].mirror.waiting == 0
    with pytest.warns(CkptdWarning, match=r"lacks the credentials in checkpoint-1/\.env"):
        assert set(os.listdir(ckptd.fetch(tmp_path / "m/exp/a", tmp_path / "node"))) == names


def test_top_shows_no_setting_that_holds_a_credential(tmp_path):
    for name in "ab":
        settings = {
            "optimizer": name,
            "cmd": f"train.py --hub-token invented-{name}",
            "argv": ["--hub-token", f"invented-{name}"],
            "env": [{"name": "API_TOKEN", "value": f"invented-{name}"}],
            "notify": f"https://chat.invalid/{RANDOM}{name}",
        }
        (make_run(tmp_path / name, [1, 2], [0.2, 0.1]) / "config.json").write_text(json.dumps(settings))
    assert [list(row.params) for row in ckptd.top(tmp_path, "val_loss")] == [["optimizer"]] * 2


def test_include_adds_files_and_only_an_exact_path_sends_a_private_one(tmp_path):
    project(tmp_path)
    assert mirrored(tmp_path, 'mirror.include = ["*.py", "mine.yaml"]') == USUAL | {
        "src/train.py",
        "mine.yaml",
    }


def test_a_file_that_has_become_private_leaves_the_mirror(tmp_path):
    run = project(tmp_path)
    mirrored(tmp_path)
    (run / "hparams.yaml").write_text(f"token: {TOKEN}\n")
    assert mirrored(tmp_path) == USUAL - {"hparams.yaml"}


@pytest.mark.parametrize("closed", ["exp", "exp/a"])
def test_what_is_fetched_of_a_private_run_is_private(tmp_path, closed):
    make_run(tmp_path / "exp/a", [1, 2])
    (tmp_path / closed).chmod(0o700)
    mirrored(tmp_path)
    assert stat.S_IMODE(ckptd.fetch(tmp_path / "m/exp/a", tmp_path / "node").stat().st_mode) == 0o600
    assert stat.S_IMODE((home_of(tmp_path / "node") / ".ckptd/fetched.json").stat().st_mode) == 0o600


def setfacl(*arguments):
    try:
        subprocess.run(["setfacl", *map(str, arguments)], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs setfacl, and a file system with access control lists")


def test_an_average_has_the_readers_that_its_inputs_lists_give(tmp_path):
    run = make_run(tmp_path / "run", [1, 2], [0.2, 0.1])
    setfacl("-m", "g::-,o::-,u:1234:r", *run.glob("*.pt"))
    setfacl("-m", "u:1235:r", run / "ckpt_2.pt")
    reconcile(run)
    readers = readers_of(run / "averaged/last5.pt")
    assert (readers.mode & 0o077, {who for _, who in readers.named}) == (0, {1234})


def test_a_home_takes_no_readers_from_the_default_list_above_it(tmp_path):
    run = tmp_path / "lab/run"
    for step in (1, 2):
        save_directory(run, step)
    subprocess.run(["chmod", "-R", "o=", run], check=True)
    setfacl("-d", "-m", "u:1234:rx", run.parent)
    reconcile(run)
    assert (beside(run) / "averaged/last5").is_dir()
    assert not any(readers_of(each).named for each in (beside(run), *beside(run).rglob("*")))


@pytest.mark.parametrize("is_named_by_sources", [False, True])
def test_scores_take_a_reader_from_a_default_list_only_if_their_sources_have_it(
    tmp_path, is_named_by_sources
):
    run = make_run(tmp_path / "exp/a", [1, 2], [0.2, 0.1])
    (tmp_path / "m").mkdir()
    setfacl("-m", "o::-,u:1234:r" if is_named_by_sources else "o::-", *run.iterdir())
    setfacl("-d", "-m", "u:1234:rX", run, tmp_path / "m")
    reconcile(run.parent, mirror=tmp_path / "m")
    manifest = next((tmp_path / "m").rglob("manifests/*.json"))
    written = (run / ".ckptd/facts.json", run / "averaged/last5.pt.json", manifest)
    assert [bool(readers_of(each).named) for each in written] == [is_named_by_sources] * 3
