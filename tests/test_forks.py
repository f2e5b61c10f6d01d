import os
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")

# In a process of its own, since a test runner may have threads, and `each` then does not fork.
JOBS = """
import logging, os, sys, time
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.work import each

def job(number):
    if sys.argv[1:]:
        os.write(1, b"1\\n")
        time.sleep(60)
    logging.getLogger("nnunet_pelvic.job").warning("said %d", number)
    if number == 3:
        raise InputError("three is bad")
    return os.getpid() != parent

class Kept(logging.Handler):
    def emit(self, record):
        said.append(record.getMessage())

parent, said = os.getpid(), []
logging.getLogger("nnunet_pelvic").addHandler(Kept())
print(*(f"{item}:{result}" for item, result in each(job, range(12), "", workers=2, in_python=True)), *said, sep="|")
"""


def test_results_errors_and_messages_come_back_in_order():
    printed = subprocess.run([sys.executable, "-c", JOBS], capture_output=True, text=True, check=True).stdout
    results = [f"{number}:{'three is bad' if number == 3 else True}" for number in range(12)]
    assert printed.strip().split("|") == [*results, *(f"said {number}" for number in range(12))]


def test_no_fork_outlives_a_killed_parent():
    with subprocess.Popen([sys.executable, "-c", JOBS, "wait"], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline().strip().isdigit()
        parent.send_signal(signal.SIGKILL)
        parent.communicate(timeout=30)  # which ends only once no process holds the pipe


def test_forks_search_trees_on_one_thread_even_if_their_parent_has_used_more():
    script = """
import numpy, threadpoolctl
from pykdtree.kdtree import KDTree
from nnunet_pelvic.work import every

def job(_):
    points = numpy.random.default_rng(0).random((2000, 3))
    KDTree(points).query(points)
    return max(pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "openmp")

print(job(0), *set(every(job, range(12), "", workers=2, in_python=True)))
"""
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, env=environment, timeout=30, check=True)
    assert done.stdout.split() == [b"2", b"1"]
