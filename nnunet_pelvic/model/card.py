"""What a package says about itself, for the person who installs it."""

import re
from collections import Counter
from collections.abc import Iterable

from nnunet_pelvic.model.package_file import Manifest
from nnunet_pelvic.model.profile import Profile
from nnunet_pelvic.model.trained import Model
from nnunet_pelvic.structures.dataset_info import DatasetInfo


def describe_compilation(manifest: Manifest) -> list[str]:
    """Sentences on how the model runs, and on the check that allows it."""
    lines = [f"The {name} stage runs on a CPU in {form.precision}." for name, form in manifest.compiled.items()]
    proof = manifest.proof
    if proof is None:
        return [*lines, "No short cut has been checked."]
    lines.append(f"On every device it uses {manifest.short_cuts}.")
    lines.append(f"Patients checked: {proof.patients}, of whom {proof.unseen} are known to be new to every fold.")
    if proof.calibrated_on:
        lines.append(f"Other patients that INT8 was calibrated on: {proof.calibrated_on}.")
    return [*lines, *(f"{trial}." for trial in proof.trials)]


def model_card(model: Model, manifest: Manifest) -> str:
    lines = [
        f"# {_plain(model.protocol.name)}",
        "",
        _plain(model.protocol.description),
        "",
        "Research software, not a medical device. A clinician must review every contour. Commission this model on",
        "your own patients with `nnunet-pelvic evaluate` before any use.",
        "",
        "## Identity",
        "",
        *(f"- {_plain(line)}" for line in _identity(model, manifest)),
        "",
        *(_ours(model, manifest, model.profile) if model.profile else _another_projects(model)),
    ]
    return "\n".join(lines) + "\n"


def _ours(model: Model, manifest: Manifest, profile: Profile) -> list[str]:
    info = DatasetInfo.from_dataset_json(model.dataset_json)
    return [
        "## Training data",
        "",
        *(f"- {_plain(line)}" for line in _cohort(model, profile, info)),
        "",
        "## Structures",
        "",
        _held_out_caption(model),
        "",
        "| Structure | Contoured | Absent | Unknown | Volumes (cc) | Open ends | Held-out DSC |",
        "|---|---|---|---|---|---|---|",
        *(f"| {' | '.join(map(_plain, _row(model, manifest, info, name)))} |" for name in model.protocol.names),
    ]


def _another_projects(model: Model) -> list[str]:
    return [
        "## Structures",
        "",
        _plain(", ".join(model.protocol.names)),
        "",
        "These are another project's weights, under its terms. Their training data is not recorded here. They are",
        f"given images that are turned to {model.orientation}.",
    ]


def _identity(model: Model, manifest: Manifest) -> list[str]:
    identity = model.identity
    lines = [
        f"{identity.name}, trained until {identity.date}, weights {identity.digest}. Its contours bear these three.",
        f"Written by {manifest.written_by}.",
    ]
    for name, stage in manifest.stages.items():
        configuration = stage.configuration
        lines.append(
            f"The {name} stage: {stage.trainer}, folds {', '.join(stage.folds)}, tiles of "
            f"{_by(configuration.patch_size)} voxels at {_by(configuration.spacing)} mm."
        )
    return [*lines, *describe_compilation(manifest), "On a GPU it runs in float16.", *model.notes]


def _cohort(model: Model, profile: Profile, info: DatasetInfo) -> list[str]:
    finest, coarsest = profile.spacing_mm
    cases = info.cases.values()
    lines = [
        f"{len(cases)} CT scans, with voxels from {_by(finest)} to {_by(coarsest)} mm.",
        f"Patient positions: {_counts(case.position for case in cases)}.",
        f"Sex: {_counts(case.sex for case in cases)}.",
    ]
    origin = model.coarse.info.plans.ours
    if origin.derived_from or origin.parent:
        lines.append(f"It started from, or was distilled from, another model (weights {origin.parent or 'unknown'}).")
    if model.trained_on:
        lines.append(f"It records {len(model.trained_on)} training scans, which evaluate keeps out of its verdict.")
    else:
        lines.append("It does not record its training scans, so evaluate cannot keep them out of its verdict.")
    return lines


def _held_out_caption(model: Model) -> str:
    cases = model.coarse.info.held_out_cases
    if not cases:
        return "There are no held-out figures: no fold of this model was scored on scans that it did not train on."
    return (
        f"The DSC is the mean over {cases} scans of the cohort, each contoured by the one fold that did not train on "
        "it, on the slices where the structure was drawn."
    )


def _row(model: Model, manifest: Manifest, info: DatasetInfo, name: str) -> list[str]:
    absent = sum(name in case.absent for case in info.cases.values())
    unknown = sum(name in case.unknown for case in info.cases.values())
    seen = model.profile.structures.get(name) if model.profile else None
    # The fine stage, which comes last, draws the structures that it was scored on.
    scores = {key: dsc for stage in manifest.stages.values() for key, dsc in stage.held_out.items()}
    return [
        name,
        str(len(info.cases) - absent - unknown),
        str(absent),
        str(unknown),
        f"{seen.volume_cc[0]:.1f} to {seen.volume_cc[1]:.1f}" if seen else "",
        ", ".join(model.protocol[name].open_ends),
        f"{scores[name]:.3f}" if name in scores else "",
    ]


def _by(sizes: Iterable[float]) -> str:
    return " x ".join(f"{size:.3g}" for size in sizes)


def _counts(values: Iterable[str | None]) -> str:
    counted = Counter(value or "not recorded" for value in values)
    return ", ".join(f"{value} ({count})" for value, count in counted.most_common())


def _plain(text: str) -> str:
    """Text that Markdown shows as it is, on one line. An underscore inside a word is no markup."""
    return re.sub(r"[\\`*\[\]<>|#&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
