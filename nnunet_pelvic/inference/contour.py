"""Contours one patient or a cohort, and writes a folder for each."""

import logging
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from nnunet_pelvic.case import Case
from nnunet_pelvic.cohort.find import CaseSource, find_cases
from nnunet_pelvic.cohort.legend import QUALITY_FILE
from nnunet_pelvic.cohort.mask_folder import CONTENTS as MASK_FOLDER_CONTENTS
from nnunet_pelvic.cohort.mask_folder import fill_mask_folder
from nnunet_pelvic.dicom.structure_set import is_our_structure_set
from nnunet_pelvic.dicom.write_structure_set import require_one_form_of_holes, write_structure_set
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import beside, check_folder, has_keys, output_folder, require_writable, write_json
from nnunet_pelvic.geometry.volume import Volume
from nnunet_pelvic.inference.delineate import Delineation, OwnRois, delineate, require_distinct_names
from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.inference.open_ends import Target, find_target
from nnunet_pelvic.inference.quality import Quality
from nnunet_pelvic.inference.readiness import ready_for_use
from nnunet_pelvic.inference.segment import Segmenter, Settings
from nnunet_pelvic.model.orientation import orientation_of
from nnunet_pelvic.model.totalsegmentator import DEFAULT_TEMPLATE
from nnunet_pelvic.model.trained import Model
from nnunet_pelvic.structures.loading import load_template
from nnunet_pelvic.structures.sources import empty_rois_for, require_known_sources
from nnunet_pelvic.structures.template import Template
from nnunet_pelvic.work import each

log = logging.getLogger(__name__)

ModelLike = Model | Path | str

RTSTRUCT_FILE, PAGE_FILE = "rtstruct.dcm", "quality.png"
_IS_QUALITY = has_keys("flags", "structures", "confidence_from")
CONTENTS = {
    QUALITY_FILE: _IS_QUALITY,
    PAGE_FILE: beside(QUALITY_FILE, _IS_QUALITY, "Matplotlib"),
    RTSTRUCT_FILE: is_our_structure_set,
    **MASK_FOLDER_CONTENTS,
}
WITHOUT_SITE = (
    "The model %s has no atlas of its site, so it checks scans by their organs alone, and cuts open ends by their "
    "length. Run its `train` command again to add one: nothing is trained."
)


@dataclass(frozen=True)
class Result:
    """One case: its `folder` and `quality`, or the `error` that kept it from being contoured."""

    case: str
    folder: Path | None = None
    quality: Quality | None = None
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    """Attributes:
    folds: The folds of a model folder to use; by default, all that are finished.
    series: Of a patient's several CTs, the one with this description, number or UID.
    structure_set: Of several structure sets, the one with the target, and for `add`.
    cut_above: An ROI of the patient's; structures whose top is an open end are cut 2 cm above it, not the PTVs.
    template: What to deliver: a built-in template's name, or a TOML file.
    add: Whether to write a copy of the patient's structure set, with its empty ROIs filled and the rest added.
    keyholes: Whether to join holes to their outer contour instead of nesting them.
    xor: Whether the contours of an ROI with holes are of the type CLOSEDPLANAR_XOR.
    verify: Whether to read each RTSTRUCT back through rt-utils.
    force: Whether to contour scans that seem to be of another body site.
    """

    folds: Sequence[int | str] = ()
    series: str | None = None
    structure_set: str | None = None
    cut_above: str | None = None
    template: Template | Path | str | None = None
    add: bool = False
    keyholes: bool = False
    xor: bool = False
    verify: bool = False
    force: bool = False

    def checked(self) -> "Options":
        """With the template read, so that a faulty one is refused before any work."""
        require_one_form_of_holes(keyholes=self.keyholes, xor=self.xor)
        return self if self.template is None else replace(self, template=load_template(self.template))

    def for_models(self, models: Sequence[Model]) -> "Options":
        """TotalSegmentator alone gets its built-in template, since its classes are no radiotherapy structures."""
        if self.template is None and len(models) == 1 and models[0].is_totalsegmentator:
            return replace(self, template=load_template(DEFAULT_TEMPLATE))
        return self


@dataclass(frozen=True, repr=False)
class _Read:
    ct: Volume
    target: Target | None
    own: OwnRois
    seconds: float


def find_scans(source: Path | str, options: Options) -> list[CaseSource]:
    """The cases that have a CT. What was left out is logged."""
    cohort = find_cases(source, series=options.series, structure_set=options.structure_set)
    if not (scans := [case for case in cohort.cases if case.has_ct]):
        raise InputError(" ".join([f"{source} holds no CT to contour. Export the CT series.", *cohort.problems[:3]]))
    for problem in cohort.problems:
        log.warning("%s", problem)
    return scans


def load_models(model: ModelLike | Sequence[ModelLike], options: Options) -> list[Model]:
    """Open the models, and refuse what cannot be done with them."""
    given = [model] if isinstance(model, Model | Path | str) else model
    models = [load_model(each, folds=options.folds, template=options.template) for each in given]
    if not models:
        raise InputError("There is no model to contour with. Give one with -m.")
    for loaded in models:
        orientation_of(loaded, options.orientation)
    protocols = [loaded.protocol for loaded in models]
    if options.template is None:
        require_distinct_names(protocols)
    else:
        require_known_sources(load_template(options.template), protocols, patients=None)
    open_ends = {end for loaded in models for spec in loaded.protocol.structures for end in spec.open_ends}
    if options.cut_above and "superior" not in open_ends:
        raise InputError("No structure of the model has an open end at its top to cut. Leave --cut-above out.")
    for loaded in models:
        if loaded.profile and loaded.profile.site is None:
            log.warning(WITHOUT_SITE, loaded.identity.name)
    return models


def contour(
    source: Path | str,
    model: ModelLike | Sequence[ModelLike],
    output: Path | str,
    options: Options | None = None,
    *,
    only: Collection[str] | None = None,
    overwrite: bool = False,
) -> list[Result]:
    """Write ``output/<case>/`` with an RTSTRUCT (a mask folder if the CT is not DICOM) and the quality flags.

    A case that fails does not stop the others; `InputError` is raised only if none succeeds. The next case is read,
    and the last one written, while the network works.

    Args:
        source: A DICOM export, a zip, mask folders or CT images.
        model: What `load_model` takes or gives; or several, which fill one structure set. A folder that has not been
            compiled for the CPU is compiled and checked now, once.
        only: The names of the cases to contour, if not all.
    """
    options = (options or Options()).checked()
    output = Path(output)
    require_writable(output)
    scans = [scan for scan in find_scans(source, options) if only is None or scan.name in only]
    _require_one_readable(scans)
    models = load_models(model, options)
    options = options.for_models(models)
    template = None if options.template is None else load_template(options.template)
    if template:
        require_sources_somewhere(template, models, scans)
    segmenters = [Segmenter(ready_for_use(loaded, [scan.ct for scan in scans], options), options) for loaded in models]
    needs_target = any(each.model.protocol.has_open_ends for each in segmenters)

    def read(scan: CaseSource) -> _Read:
        began, folder = time.perf_counter(), output / scan.name
        if scan.path.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{folder} is the patient's own folder. Choose another output.")
        check_folder(folder, CONTENTS, inputs=scan.files(), overwrite=overwrite)
        if options.add and scan.structure_set_file() is None:
            raise InputError(f"{scan.path} has no RTSTRUCT to add to. Export it with the CT, or leave --add out.")
        own = _own_rois(scan) if template or options.add else OwnRois()
        ct = scan.ct()
        target = find_target(scan, ct.grid, options.cut_above) if needs_target else None
        return _Read(ct, target, own, time.perf_counter() - began)

    def write(scan: CaseSource, loaded: _Read, delineation: Delineation, seconds: float) -> Result:
        try:
            quality = _write(scan, loaded, delineation, output / scan.name, options, seconds, overwrite)
        except InputError as error:
            return _failure(scan, error)
        log.info("%s", "\n  ".join([f"{scan.name}: contoured in {quality.seconds:.1f} s", *quality.remarks]))
        return Result(scan.name, output / scan.name, quality)

    results: list[Result] = []
    with ThreadPoolExecutor(1) as writer:
        writing: list[Future[Result]] = []
        for scan, loaded in each(read, scans, "Contouring", workers=1):
            try:
                if isinstance(loaded, InputError):
                    raise loaded
                began = time.perf_counter()
                done = delineate(
                    loaded.ct,
                    segmenters,
                    smooth=scan.series is not None,
                    position=scan.position,
                    sex=scan.sex,
                    target=loaded.target,
                    force=options.force,
                    template=template,
                    own=loaded.own,
                    add=options.add,
                )
            except InputError as error:
                results.append(_failure(scan, error))
                continue
            seconds = loaded.seconds + time.perf_counter() - began
            results += [future.result() for future in writing]
            writing = [writer.submit(write, scan, loaded, done, seconds)]
        results += [future.result() for future in writing]
    if all(result.error for result in results):
        raise InputError(describe_failures(results))
    return sorted(results, key=lambda result: result.case)


def _own_rois(scan: CaseSource) -> OwnRois:
    """A damaged set must not stop the contouring."""
    try:
        return OwnRois(scan.structures(), scan.unreadable(), scan.approval() == "REJECTED")
    except InputError as error:
        log.warning("%s: None of the patient's own ROIs is used. %s", scan.name, error)
        return OwnRois()


def require_sources_somewhere(template: Template, models: Sequence[Model], scans: Sequence[CaseSource]) -> None:
    """Refuse at once a source that no model and no patient has. Sets are read only until one has them all."""
    protocols = [model.protocol for model in models]
    refusals = []
    for own in chain([OwnRois()], map(_own_rois, scans)):
        try:
            return require_known_sources(template, protocols, own.structures, own.unreadable)
        except InputError as error:
            refusals.append(error)
    raise refusals[-1]


def _require_one_readable(scans: Sequence[CaseSource]) -> None:
    """From the headers, so that absurd input is refused before a model takes its seconds and its memory."""
    failures = []
    for scan in scans:
        try:
            scan.grid()
        except InputError as error:
            failures.append(_failure(scan, error))
        else:
            return
    raise InputError(describe_failures(failures))


def describe_failures(results: Sequence[Result]) -> str:
    """One paragraph on the cases that failed."""
    errors = [result.error for result in results if result.error]
    count = f"{len(errors)} of {len(results)} cases were not contoured. " if len(results) > 1 else ""
    return count + " ".join(dict.fromkeys(errors))


def _failure(scan: CaseSource, error: InputError) -> Result:
    return Result(scan.name, error=str(error) if scan.name in str(error) else f"{scan.name}: {error}")


def _write(
    scan: CaseSource,
    loaded: _Read,
    delineation: Delineation,
    folder: Path,
    options: Options,
    seconds: float,
    overwrite: bool,
) -> Quality:
    from nnunet_pelvic.inference.quality_page import draw_quality_page

    began = time.perf_counter()
    ct = loaded.ct
    structures = delineation.structures
    label = load_template(options.template).label if options.template and not options.add else None
    with output_folder(folder, CONTENTS, inputs=scan.files(), overwrite=overwrite) as partial:
        if scan.series is None:
            fill_mask_folder(Case(scan.name, ct, structures, sex=scan.sex, position=scan.position), partial)
        else:
            write_structure_set(
                partial / RTSTRUCT_FILE,
                scan.series,
                structures,
                label=label,
                keyholes=options.keyholes,
                xor=options.xor,
                into=empty_rois_for(structures, loaded.own.structures),
                add_to=scan.structure_set_file() if options.add else None,
                verify=options.verify,
            )
        draw_quality_page(ct, delineation, partial / PAGE_FILE, scan)
        quality = delineation.quality.model_copy(update={"seconds": round(seconds + time.perf_counter() - began, 2)})
        write_json(partial / QUALITY_FILE, quality.model_dump(mode="json"))
    return quality
