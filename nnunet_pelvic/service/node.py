"""The DICOM node: CT comes in, waits until it is whole, is contoured once, and its structure set goes out."""

import logging
import textwrap
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from io import BytesIO
from weakref import WeakKeyDictionary, ref

from pydicom import Dataset, dcmread
from pynetdicom import Association

from nnunet_pelvic.dicom.ct import CtSeries
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import require_writable
from nnunet_pelvic.scratch import PRIVATE, clear_dead, held_folder
from nnunet_pelvic.service.anonymity import anonymous, anonymous_log
from nnunet_pelvic.service.completeness import beyond, doubt, missing, planes
from nnunet_pelvic.service.config import NodeConfig
from nnunet_pelvic.service.contourer import Contourer, LoadedModels, drawn_by, model_contourer
from nnunet_pelvic.service.delivery import deliver, deliver_page
from nnunet_pelvic.service.disk import digest, write_durably
from nnunet_pelvic.service.follow_up import FollowUp
from nnunet_pelvic.service.health import Heart, Pulse, only_node
from nnunet_pelvic.service.intake import Intake, Transfer
from nnunet_pelvic.service.ledger import Ledger
from nnunet_pelvic.service.network import Unreachable, listening, tls_context
from nnunet_pelvic.service.queue import Job, Queue
from nnunet_pelvic.service.watch import Watcher

log = logging.getLogger(__name__)


FOLDERS = (".", "images", "results", "structure-sets", "inbox", "delivered")
DOUBLINGS = 5  # of `retry_seconds`
REPLACEMENT = "Replaces any earlier structure set of this CT: slices came or changed after that one was made."


def serve(config: NodeConfig, contourer: Contourer | None = None) -> None:
    """Run a node until it is interrupted or killed, which is safe at any moment."""
    with running(config, contourer):
        while True:
            time.sleep(1)


@contextmanager
def running(config: NodeConfig, contourer: Contourer | None = None) -> Iterator[None]:
    """Run a node in the background while the block runs. `contourer` takes the place of the trained models."""
    if config.watch and not config.watch.is_dir():
        raise InputError(f"{config.watch} is not a folder, so it cannot be watched. Make it, or correct the path.")
    tls_context(config.tls, incoming=False)  # bad files stop the start, not the first delivery
    for name in FOLDERS:
        (config.state / name).mkdir(mode=PRIVATE, parents=True, exist_ok=True)
    if config.import_folder:
        require_writable(config.import_folder)
        config.import_folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        heart = stack.enter_context(only_node(config.state))
        for folder in (*(config.state / name for name in FOLDERS), *config.state.glob("*/*/")):
            clear_dead(folder)
        queue = stack.enter_context(closing(Queue(config.state, create=True)))
        ledger = stack.enter_context(closing(Ledger.create(config.state)))
        spool = stack.enter_context(held_folder(config.state, "spool", mode=PRIVATE))
        node = _Node(config, Intake(config, queue, ledger, spool), contourer or model_contourer(config), heart)
        if config.allow:
            stack.enter_context(listening(config, config.host, node.store, senders=config.allow, released=node.release))
            log.info("Listening as %s on %s:%d.", config.ae_title, config.host, config.port)
        pause = min(config.quiet_seconds / 4, 1)
        for step in (node.check, node.contour, node.send, node.follow_up.follow_up, node.intake.purge, node.pulse):
            stack.enter_context(_repeating(step, pause, node.troubles))
        if config.watch:
            watcher = Watcher(config.watch, node.intake)
            stack.enter_context(_repeating(watcher.scan, min(config.quiet_seconds / 4, 5), node.troubles))
            log.info("Watching %s.", config.watch)
        yield


@contextmanager
def _repeating(step: Callable[[], None], pause_s: float, troubles: dict[str, str]) -> Iterator[None]:
    """While the step keeps failing, `troubles` says so under its name."""
    stop = threading.Event()
    name = step.__name__

    def loop() -> None:
        while not stop.wait(pause_s):
            try:
                step()
                troubles.pop(name, None)
            except Exception as error:  # a full disk or a lost share must not end the node
                cause = f"{type(error).__name__} {getattr(error, 'strerror', None) or ''}".strip()
                trouble = f"The step {name!r} failed, and is tried again: {cause}."
                if trouble != troubles.get(name):
                    log.error("%s", trouble)
                troubles[name] = trouble

    thread = threading.Thread(target=loop, name=step.__name__, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


class _Node:
    """The steps of the work. Each has its own thread, and moves series from one state of the queue to the next."""

    def __init__(self, config: NodeConfig, intake: Intake, contourer: Contourer, heart: Heart) -> None:
        self.config = config
        self.intake = intake
        self.queue = intake.queue
        self.contourer = contourer
        self.transfers: WeakKeyDictionary[Association, Transfer] = WeakKeyDictionary()
        self.started = time.time()
        self.heart = heart
        self.follow_up = FollowUp(config, intake)
        self.troubles: dict[str, str] = {}

    def pulse(self) -> None:
        """Tell `status` that the node works, and what a person should know."""
        models = self.contourer.identities if isinstance(self.contourer, LoadedModels) else ()
        troubles = tuple(self.troubles.copy().values())
        drifts = tuple(self.follow_up.drifts.values())
        self.heart.beat(Pulse(ready=True, models=models, troubles=troubles, drifts=drifts))

    def store(self, association: Association, content: bytes) -> int:
        if association not in self.transfers:
            weak = ref(association)

            def is_alive() -> bool:
                thread = weak()
                return thread is not None and thread.is_alive()

            self.transfers[association] = Transfer(association.requestor.ae_title, is_alive)
        return self.intake.take(content, self.transfers[association])

    def release(self, association: Association) -> None:
        if transfer := self.transfers.pop(association, None):
            self.intake.finish(transfer)

    def _silence(self, job: Job) -> float:
        """For how many seconds more of this series could have come, and has not."""
        return 0 if self.intake.arriving(job.id) else time.time() - max(job.received, self.started)

    def check(self) -> None:
        """Pass on each series that has come to rest and is whole."""
        for job in self.queue.jobs("receiving"):
            silence = self._silence(job)
            if silence >= self.config.quiet_seconds:
                self._check(job, silence)

    def _check(self, job: Job, silence: float) -> None:
        slices = self.queue.slices(job.id)
        proof = missing(slices)
        if proof:
            self._hold(job, silence, f"Not whole: {proof}. Send it again.")
            return
        if not planes(slices):
            self._move(job, "skipped", "It holds only localisers or reformats.")
            return
        sign = doubt(slices, interrupted=self.queue.interrupted(job.id))
        is_accepted = job.accepted == job.revision
        if sign and not is_accepted:
            self._hold(job, silence, f"Perhaps not whole: {sign}. Send it again, or use `status --accept`.")
            return
        self._move(job, "sending" if self.queue.result(job).exists() else "contouring")

    def _hold(self, job: Job, silence: float, reason: str) -> None:
        if silence > self.config.give_up_minutes * 60:
            self._move(job, "set aside", reason)
        elif reason != job.reason and self.queue.update(job, reason=reason):
            log.warning("Series %s: waiting. %s", job.id, reason)

    def _move(self, job: Job, state: str, reason: str = "") -> None:
        if self.queue.update(job, state=state, reason=reason, attempts=0, due=0):
            level = logging.WARNING if state == "set aside" else logging.INFO
            log.log(level, "%s", f"Series {job.id} ({job.slices} slices): {state}. {reason}".strip())

    def _attempt(self, job: Job, **changes: object) -> bool:
        """Count an attempt before it is made, so that one which kills the process counts too."""
        return self.queue.update(job, attempts=job.attempts + 1, due=self._later(job), **changes)

    def _later(self, job: Job) -> float:
        return time.time() + self.config.retry_seconds * 2 ** min(job.attempts, DOUBLINGS)

    def _failed(self, job: Job, reason: str, **changes: object) -> None:
        if self.queue.update(job, reason=reason, due=self._later(job), **changes) and reason != job.reason:
            log.warning("Series %s: will be tried again. %s", job.id, reason)

    def contour(self) -> None:
        """Contour the series that has waited longest."""
        job = next((job for job in self.queue.jobs("contouring") if job.due <= time.time()), None)
        if job is None:
            return
        if job.attempts >= self.config.attempts:
            cause = job.reason or "The node was killed each time; it may have too little memory."
            self._move(job, "set aside", f"Contouring failed {job.attempts} times. {cause}")
        elif self._attempt(job):
            header = Dataset()
            try:
                stack = planes(self.queue.slices(job.id))
                first = CtSeries.from_files([self.queue.images(job.id) / f"{stack[0].name}.dcm"])
                header = first.header
                self.intake.add_structure_sets(job.id, first.headers[0])
                self._contour(job, header)
            except InputError as error:
                self._move(job, "set aside", anonymous(str(error), header))
            except Exception as error:
                self._failed(job, anonymous(f"{type(error).__name__}: {error}", header))

    def _contour(self, job: Job, header: Dataset) -> None:
        setup = self.config.setup_for(header)
        if setup is None:
            raise InputError("No rule fits its headers, and there is no default model. Add one, and retry it.")
        if setup == "skip":
            self._move(job, "skipped", "A rule says so.")
            return
        with held_folder(self.config.state, "contouring", mode=PRIVATE) as scratch:
            with anonymous_log(header):
                flags = self.contourer(self.queue.images(job.id), setup, scratch) or ()
            results = list(scratch.glob("*/rtstruct.dcm"))
            if len(results) != 1:
                raise InputError(f"It gave {len(results)} structure sets, not one. Send each scan as its own series.")
            structure_set = dcmread(results[0])
            for report in results[0].parent.glob("quality.*"):
                write_durably(self.queue.result(job).with_name(report.name), report.read_bytes())
            for model in drawn_by(results[0].parent):
                log.info("Series %s: drawn by %s.", job.id, model)
        study = structure_set.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence[0]
        images = study.RTReferencedSeriesSequence[0].ContourImageSequence
        left_out = beyond(self.queue.slices(job.id), {digest(image.ReferencedSOPInstanceUID) for image in images})
        if left_out:
            raise InputError(f"{left_out} of its slices do not belong with the rest. Send each scan as its own series.")
        notes = " ".join([REPLACEMENT] * job.replaces + list(flags))
        if notes:  # the planner never sees this node's log
            description = textwrap.shorten(f"{notes} {structure_set.get('StructureSetDescription') or ''}", 1024)
            structure_set.StructureSetDescription = description.encode("ascii", "replace").decode()
        structure_set.save_as(content := BytesIO())
        write_durably(self.queue.result(job), content.getvalue())
        self.queue.update(job, notes=anonymous(notes, header))
        self._move(job, "sending")  # which does nothing if a slice has come meanwhile

    def send(self) -> None:
        """Deliver what is due. A destination that is down is waited for without limit."""
        for job in self.queue.jobs("sending"):
            if job.due > time.time() or self.intake.arriving(job.id):
                continue
            if not self._attempt(job, offered=job.offered or job.revision):
                continue
            try:
                deliver(self.queue.result(job), self.config)
            except Unreachable as error:
                self._failed(job, str(error), attempts=min(job.attempts + 1, DOUBLINGS))
            except Exception as error:
                reason = str(error) if isinstance(error, InputError) else f"{type(error).__name__} while sending."
                if job.attempts + 1 >= self.config.attempts:
                    self._move(job, "set aside", reason)
                else:
                    self._failed(job, reason)
            else:
                self._delivered(job)

    def _delivered(self, job: Job) -> None:
        result = self.queue.result(job)
        picture = result.with_name("quality.png")
        has_page = self.config.send_quality_page and picture.exists()
        mishap = deliver_page(result, picture, self.config) if has_page else ""
        self.follow_up.keep(job)
        self._move(job, "sent", f"{mishap} {job.notes}".strip())
