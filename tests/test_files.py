import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Barrier, Event

import pytest

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import contains, exclusive, has_columns, new_file, output_file, output_folder, private_file
from nnunet_pelvic.scratch import clear_dead, clear_dead_scratch, held_folder, scratch_folder

OURS = contains("ours")
CONTENTS = {"index.txt": OURS, "report.txt": OURS, "parts/*.txt": OURS}

# A command that stops for ever in the middle of its work, with a scratch folder and half its output.
BUSY = """
import sys, time
from nnunet_pelvic.cli import doctor, main
from nnunet_pelvic.files import output_folder
from nnunet_pelvic.scratch import scratch_folder

def command():
    with scratch_folder() as scratch, output_folder(sys.argv[1], {}, inputs=(), overwrite=False) as partial:
        (scratch / "slice.dcm").write_text("a patient")
        (partial / "half.txt").write_text("half")
        print(flush=True)
        time.sleep(100)

doctor.command = command
main(["doctor"])
"""


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def read(folder):
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}


def write(folder, files, *, inputs=(), overwrite=True, shared=False):
    with output_folder(folder, CONTENTS, inputs=inputs, overwrite=overwrite, shared=shared) as partial:
        fill(partial, files)


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr("tempfile.tempdir", None)
    return folder


@contextmanager
def busy(output):
    with subprocess.Popen([sys.executable, "-c", BUSY, output], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


def test_overwriting_removes_all_earlier_output_and_nothing_else(tmp_path):
    theirs = {"notes.doc": "theirs", "parts/dose.txt": "theirs", "parts/RS.dcm": "theirs"}
    fill(tmp_path, {"index.txt": "ours 1", "report.txt": "ours 1", "parts/stale.txt": "ours 1"} | theirs)
    write(tmp_path, {"index.txt": "ours 2", "parts/new.txt": "ours 2"})
    assert read(tmp_path) == {"index.txt": "ours 2", "parts/new.txt": "ours 2"} | theirs


@pytest.mark.parametrize("name", ["report.txt", "parts/a.txt", "undeclared.txt"])
def test_a_foreign_file_in_the_way_stops_the_whole_output(tmp_path, name):
    before = read(fill(tmp_path, {"index.txt": "ours 1", name: "theirs"}))
    with pytest.raises(InputError, match="never replaced"):
        write(tmp_path, {"index.txt": "ours 2", name: "ours 2"})
    assert read(tmp_path) == before


@pytest.mark.parametrize("source", ["report.txt", "parts", "."])
def test_earlier_output_that_is_now_an_input_stays(tmp_path, source):
    before = read(fill(tmp_path, {"report.txt": "ours", "parts/a.txt": "ours"}))
    with pytest.raises(InputError, match="input"):
        write(tmp_path, {"index.txt": "ours"}, inputs=[tmp_path / source])
    assert read(tmp_path) == before


def test_a_shared_folder_may_hold_the_inputs(tmp_path):
    fill(tmp_path, {"ratings.csv": "theirs"})
    write(tmp_path, {"report.txt": "ours"}, inputs=[tmp_path / "ratings.csv"], overwrite=False, shared=True)
    assert read(tmp_path) == {"ratings.csv": "theirs", "report.txt": "ours"}


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_known_under_another_name(tmp_path, link):
    fill(tmp_path, {"in.txt": "ours"})
    link(tmp_path / "in.txt", tmp_path / "out.txt")
    claim = output_file(tmp_path / "out.txt", OURS, inputs=[tmp_path / "in.txt"], overwrite=True)
    with pytest.raises(InputError, match="input"), claim:
        pytest.fail("the work began")


@pytest.mark.parametrize("content", [b"", b"\xff\x00DICM", b"name,volume_cc\n"])
def test_a_file_of_another_kind_is_not_replaced(tmp_path, content):
    (path := tmp_path / "out.csv").write_bytes(content)
    claim = output_file(path, has_columns("structure", "volume_cc"), inputs=(), overwrite=True)
    with pytest.raises(InputError, match="never replaced"), claim:
        pytest.fail("the work began")


def test_a_file_that_appears_during_the_work_is_not_replaced(tmp_path):
    with pytest.raises(InputError), output_file(tmp_path / "out.txt", OURS, inputs=(), overwrite=True) as partial:
        partial.write_text("ours")
        fill(tmp_path, {"out.txt": "theirs"})
    assert read(tmp_path) == {"out.txt": "theirs"}


def test_failed_work_leaves_not_even_a_folder(tmp_path):
    with pytest.raises(ZeroDivisionError), output_folder(tmp_path / "a" / "b", {}, inputs=(), overwrite=False):
        raise ZeroDivisionError
    assert not list(tmp_path.iterdir())


def test_a_file_that_cannot_be_moved_leaves_the_earlier_output_whole(tmp_path, monkeypatch):
    before = read(fill(tmp_path, {"index.txt": "ours 1", "report.txt": "ours 1"}))
    rename = Path.rename

    def in_use(path, target):
        if path == tmp_path / "index.txt":
            raise PermissionError(13, "It is open in another program")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", in_use)
    with pytest.raises(PermissionError):
        write(tmp_path, {"index.txt": "ours 2", "report.txt": "ours 2"})
    assert read(tmp_path) == before


def test_a_disk_that_reports_late_that_it_is_full_publishes_nothing(tmp_path, monkeypatch):
    def full(handle):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*out"):
        write(tmp_path / "out", {"index.txt": "ours"})
    assert not list(tmp_path.iterdir())


def test_an_output_that_cannot_be_made_is_found_before_the_work(tmp_path):
    fill(tmp_path, {"file": ""})
    with pytest.raises(InputError, match="out cannot be written"), exclusive(tmp_path / "file" / "out"):
        pytest.fail("the work began")


def test_work_is_staged_with_ordinary_permissions(tmp_path):
    (tmp_path / "ordinary").mkdir()
    with output_folder(tmp_path / "out", {}, inputs=(), overwrite=False) as partial:
        modes = {partial.stat().st_mode, partial.parent.stat().st_mode}  # Windows derives the ACL from them
    assert modes == {(tmp_path / "ordinary").stat().st_mode}


@pytest.mark.parametrize("exists", [False, True])
def test_of_two_that_start_together_one_is_refused(tmp_path, exists):
    output, start, refused = tmp_path if exists else tmp_path / "out", Barrier(2), Event()

    def run(number):
        start.wait()
        try:
            with output_folder(output, CONTENTS, inputs=(), overwrite=True) as partial:
                fill(partial, {"index.txt": f"ours {number}"})
                assert refused.wait(60)
        except InputError as error:
            refused.set()
            return str(error)

    outcomes = list(ThreadPoolExecutor(2).map(run, range(2)))
    winner = outcomes.index(None)
    assert "Another command is writing" in outcomes[1 - winner]
    assert list(read(tmp_path).values()) == [f"ours {winner}"]


@pytest.mark.skipif(os.name != "posix", reason="modes are POSIX's")
def test_a_key_is_private_from_its_first_byte(tmp_path):
    with private_file(tmp_path / "key.csv") as partial:
        partial.write_text("names")
        assert partial.parent.stat().st_mode & 0o777 == 0o700
    assert (tmp_path / "key.csv").stat().st_mode & 0o777 == 0o600


def test_a_key_is_never_replaced(tmp_path):
    fill(tmp_path, {"key.csv": "first"})
    with pytest.raises(InputError, match="never replaced"), private_file(tmp_path / "key.csv") as partial:
        partial.write_text("second")
    assert read(tmp_path) == {"key.csv": "first"}


@pytest.mark.skipif(os.name != "posix", reason="these signals are POSIX's")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_terminated_command_cleans_up(tmp_path, temporary, name):
    if signal.getsignal(getattr(signal, name)) == signal.SIG_IGN:
        pytest.skip("the tests run under nohup")
    with busy(tmp_path / "out") as process:
        process.send_signal(getattr(signal, name))
        assert process.wait() == 128 + getattr(signal, name)
    assert list(tmp_path.rglob("*")) == [temporary]


def test_the_next_run_clears_what_a_killed_one_left_but_not_a_live_ones(tmp_path, temporary):
    (output := tmp_path / "out").mkdir()
    with busy(output) as process:
        clear_dead_scratch()
        with pytest.raises(InputError, match="Another command"):
            write(output, {})
        assert {"a patient", "half"} <= set(read(tmp_path).values())
        process.kill()
        process.wait()
    clear_dead_scratch()
    write(output, {"index.txt": "ours"}, overwrite=False)
    assert sorted(tmp_path.rglob("*")) == [output, output / "index.txt", temporary]


def test_a_users_folder_with_a_similar_name_is_not_scratch(temporary):
    files = {"nnunet-pelvic-demo/report.html": "theirs", "nnunet-pelvic-training/log": "theirs"}
    fill(temporary, files)
    with scratch_folder():
        clear_dead_scratch()
    assert read(temporary) == files


def test_clearing_never_takes_a_folder_that_is_being_made(tmp_path):
    def work(_):
        for _ in range(40):
            clear_dead(tmp_path)
            with held_folder(tmp_path, "work") as folder:
                (folder / "file").write_text("work")
                clear_dead(tmp_path)
                assert (folder / "file").read_text() == "work"

    list(ThreadPoolExecutor(4).map(work, range(4)))
    assert not list(tmp_path.iterdir())


def test_a_library_that_fails_to_write_is_reported_as_the_disk(tmp_path):
    with pytest.raises(OSError, match=r"unexpected pos.*weights\.pth"), new_file(tmp_path / "weights.pth"):
        raise RuntimeError("unexpected pos 576 vs 534")
    assert not list(tmp_path.iterdir())


def test_what_the_first_release_left_is_cleared_and_a_users_folder_of_such_a_name_is_not(tmp_path):
    (tmp_path / ".partial-k3x_9qab").mkdir(0o700)
    (tmp_path / ".partial-k3x_9qab" / "report").mkdir()
    (tmp_path / ".partial-download").mkdir()
    for name in ("a.dcm", "b.dcm"):
        (tmp_path / ".partial-download" / name).write_text("mine")
    clear_dead(tmp_path)
    assert [folder.name for folder in tmp_path.iterdir()] == [".partial-download"]
