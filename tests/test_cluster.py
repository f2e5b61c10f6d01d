import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from ipaddress import ip_address
from pathlib import Path

import pytest

from nnunet_pelvic import cluster
from nnunet_pelvic.cluster import Slurm, require_slurm, run_on_gpus, run_on_slurm
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.model.checkpoints import read_checkpoint
from nnunet_pelvic.trainers.train import train
from tests.toy import dsc, toy_case, toy_protocol, write_toy_cohort

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="submitit needs POSIX signals")

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={home}/munge.socket
SlurmUser=root
StateSaveLocation={home}
SlurmdSpoolDir={home}
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
KillWait=1
NodeName={host} NodeAddr=127.0.0.1 CPUs=8 RealMemory=64000
PartitionName=main Nodes=ALL Default=YES
"""


def run(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end
        time.sleep(0.1)
    return found


def cancel_all() -> None:
    run("scancel", "--me")
    until(lambda: not run("squeue", "--noheader"))


@pytest.fixture(scope="module")
def one_node():
    """A Slurm of our own, on loopback."""
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))) or os.geteuid():
        pytest.skip("needs Slurm, and root")
    if not ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
        pytest.skip("Slurm listens on the address of the host's name, which is not loopback here")
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        home.chmod(0o755)  # munged insists
        with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
            ports = first.getsockname()[1], second.getsockname()[1]
        host = socket.gethostname().partition(".")[0]
        (home / "slurm.conf").write_text(CONFIGURATION.format(host=host, ports=ports, home=home))
        (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # unused, but v2 would call on systemd
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("SLURM_CONF", str(home / "slurm.conf"))
        patch.setenv("OMP_NUM_THREADS", "1")

        def start(*command: str) -> None:
            stack.callback(stack.enter_context(subprocess.Popen(command, cwd=home)).terminate)

        run("mungekey", f"--keyfile={home}/munge.key")
        files = (f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed"))
        start("munged", "--foreground", f"--socket={home}/munge.socket", *files)
        until((home / "munge.socket").exists, 20)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        until(lambda: run("sinfo", "--noheader", "--format=%T") == "idle", 20)
        yield


@pytest.fixture
def background(one_node):
    """A thread to wait in. No job outlives the test."""
    with ThreadPoolExecutor(1) as pool:
        yield pool
        cancel_all()


def test_two_folds_train_as_one_array_and_one_resumes_after_the_signal(background, cli, tmp_path, monkeypatch):
    results = tmp_path / "my results"
    monkeypatch.setenv("nnUNet_results", str(results))
    convert(write_toy_cohort(tmp_path / "export", 3), 1, toy_protocol({"epochs": 5, "steps_per_epoch": 6}))
    training = background.submit(cli, "train", "-d", 1, "--folds", 0, 1, "--device", "cpu", "--slurm")
    log = until(lambda: training.done() or next(results.rglob("*_1_0_log.err"), None))
    assert not training.done(), training.result().err
    job = log.name.removesuffix("_0_log.err")
    until(lambda: "Fold 1: " in log.read_text())
    run("scancel", "--signal=USR2", job)
    until(lambda: run("squeue", "--noheader", f"--jobs={job}", "--format=%T") == "PENDING")
    saved = read_checkpoint(next(results.rglob("fold_1/checkpoint_latest.pth")))["init_args"]["schedule"]["steps"]
    run("scontrol", "update", f"JobId={job}", "StartTime=now")  # Slurm holds a requeued job for two minutes

    outcome = training.result()
    assert outcome.status == 0, outcome.err
    steps = [int(step) for step in re.findall(r"Fold 1: \d+%, step (\d+)", log.read_text())]
    assert 6 <= saved < 30 and steps[steps.index(saved) + 1] == min(saved + 6, 30)
    assert len(list(results.rglob("*_submission.sh"))) == 1
    for fold in (0, 1):
        folder = Path(outcome.out.splitlines()[-1], f"fold_{fold}")
        assert read_checkpoint(folder / "checkpoint_final.pth")["init_args"]["schedule"]["steps"] == 30
        assert json.loads((folder / "validation" / "summary.json").read_text())["metric_per_case"]


def test_a_cohort_is_split_and_earlier_output_is_kept(background, trained, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("nnunet_pelvic.inference.on_slurm.CASES_A_JOB", 2)
    output = tmp_path / "new contours"
    (output / "toy_3").mkdir(parents=True)
    (output / "toy_3" / "mine.txt").touch()
    options = "--device", "cpu", "--exact", "--fold", 0, "--slurm"
    outcome = cli("contour", trained.home / "export", "-m", trained.model, "-o", output, *options)
    assert outcome.out.splitlines() == [str(output / f"toy_{seed}") for seed in range(3)], outcome.err
    assert (outcome.status, "toy_3 already exists" in outcome.err) == (1, True)
    assert [file.name for file in (output / "toy_3").iterdir()] == ["mine.txt"]
    array = re.search(r"Slurm job (\d+)", outcome.err)[1]
    assert run("squeue", "--noheader", "--states=all", f"--jobs={array}", "--format=%T").split() == ["COMPLETED"] * 2
    for seed in range(3):
        found = {s.name: s.shape for s in find_cases(output / f"toy_{seed}").cases[0].structures()}
        assert dsc(toy_case(seed).structures[0].shape, found["Ball_L"]) > 0.8


def test_users_text_stays_text(background, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = """Ann's "best" $(touch ran); `touch ran` #1"""

    def comment():
        return subprocess.check_output(["squeue", "-h", "-j", os.environ["SLURM_JOB_ID"], "-o", "%k"], text=True)

    slurm = Slurm.from_text(5, [f"--comment={text}", "mem_per_cpu=1G", "exclusive"])
    assert run_on_slurm([comment], tmp_path / text, slurm, gpu=False) == [f"{text}\n"]
    assert [path.name for path in tmp_path.iterdir()] == [text]


def test_a_queued_job_blocks_a_second_run_and_its_cancelling_is_reported(background, tmp_path):
    waiting = background.submit(run_on_slurm, [int], tmp_path, Slurm(5, {"hold": ""}), gpu=False)
    until(lambda: run("squeue", "--noheader"))
    with pytest.raises(InputError, match="still has jobs"):
        require_slurm(tmp_path)
    cancel_all()
    with pytest.raises(InputError, match=r"1 of 1 jobs failed \(it was cancelled"):
        waiting.result()


def test_ctrl_c_cancels_the_array(background, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(cluster, "_follow", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_on_slurm([int, int], tmp_path, Slurm(5, {"hold": ""}), gpu=False)
    assert not run("squeue", "--noheader")


def test_a_refused_request_gives_slurms_reason(background, tmp_path):
    with pytest.raises(InputError, match=r"(?i)invalid partition.*Slurm\(options=\)"):
        run_on_slurm([int, int], tmp_path, Slurm(5, {"partition": "none"}), gpu=False)
    assert not list(tmp_path.iterdir())


def test_without_sbatch_nothing_is_prepared_or_overwritten(trained, cli, tmp_path, monkeypatch):
    kept = tmp_path / "nnUNet_results" / trained.model.relative_to(trained.home / "nnUNet_results")
    kept.mkdir(parents=True)
    monkeypatch.setenv("PATH", str(tmp_path))
    contouring = "contour", trained.home / "export", "-m", trained.model, "-o", tmp_path / "out"
    for command in (("train", "-d", 1), contouring):
        outcome = cli(*command, "--slurm", "--overwrite")
        assert (outcome.status, "sbatch is not on the PATH" in outcome.err) == (1, True)
    assert kept.exists() and not (tmp_path / "out").exists()


@pytest.mark.parametrize("option", ["comment=a\nb", "a b=c", "=gpu", "-p gpu", "time=5", "ntasks=2"])
def test_unusable_options_are_refused(option):
    with pytest.raises(InputError, match="sbatch option"):
        Slurm.from_text(5, [option])


def test_a_gpu_is_asked_for_once():
    assert Slurm().requests(gpu=True)["gpus-per-node"] == "1"
    assert "gpus-per-node" not in Slurm(options={"gres": "gpu:a100:1"}).requests(gpu=True)


@pytest.mark.parametrize("name", ["100%j", "a\nb", "a\\b"])
def test_folders_that_would_be_misread_are_refused(tmp_path, name):
    with pytest.raises(InputError, match="Use another folder"):
        run_on_gpus({"0": int}, tmp_path / name)


def test_each_lane_sees_its_own_gpu_from_the_moment_it_is_loaded(tmp_path):
    class SeenOnLoading:
        def __reduce__(self):
            return os.getenv, ("CUDA_VISIBLE_DEVICES",)

    gpus = ["3", "GPU-5e1f"]
    assert run_on_gpus({gpu: partial(str, SeenOnLoading()) for gpu in gpus}, tmp_path / "my jobs") == gpus


def test_a_failed_lane_is_reported_and_the_others_finish(tmp_path):
    with pytest.raises(InputError, match=r"1 of 2 jobs failed \(ValueError: invalid literal.*log\.err"):
        run_on_gpus({"0": partial(int, "x"), "1": (tmp_path / "done").touch}, tmp_path)
    assert (tmp_path / "done").exists()


def test_a_job_that_gets_no_further_is_not_queued_for_ever():
    job = cluster._Resumable(int)
    for _ in range(2):
        job = job.checkpoint().function
    with pytest.raises(InputError, match="time limit 3 times"):
        job.checkpoint()


def test_a_job_is_given_up_after_thirty_days():
    assert Slurm(minutes=24 * 60).most_requeues == 30


def test_a_slurm_job_that_asks_for_a_gpu_may_not_choose_the_cpu(trained, monkeypatch):
    def submit(jobs, *_, gpu, resume):
        raise InputError(f"{jobs[0].device} {gpu}")

    monkeypatch.setattr("nnunet_pelvic.trainers.train.require_slurm", lambda _: None)
    monkeypatch.setattr("nnunet_pelvic.trainers.train.run_on_slurm", submit)
    with pytest.raises(InputError, match=r"^cuda True$"):
        train(1, folds=[0], slurm=Slurm())


def test_the_progress_of_a_job_is_shown_by_the_waiting_command(tmp_path, caplog):
    with caplog.at_level("INFO", "nnunet_pelvic"):
        run_on_gpus({"0": partial(os.write, 2, b"10:00: Fold 3: 40%, step 8\nother words\n")}, tmp_path)
    assert caplog.messages[-1] == "Fold 3: 40%, step 8"
