"""What a package says about itself, for the person who installs it."""

from nnunet_pelvic.model.package_file import Manifest
from nnunet_pelvic.model.trained import Model


def describe_compilation(manifest: Manifest) -> list[str]:
    """One sentence for each stage's compiled form."""
    lines = []
    for name, compilation in manifest.compiled.items():
        line = f"The {name} stage runs on a CPU in {compilation.precision}."
        if agreement := compilation.int8_agreement:
            worst = min(agreement, key=agreement.__getitem__)
            mean = sum(agreement.values()) / len(agreement)
            line += f" INT8 agreed with float at DSC {mean:.3f}; least for {worst}, {agreement[worst]:.3f}."
        lines.append(line)
    return lines


def model_card(model: Model, manifest: Manifest) -> str:
    profile, protocol = manifest.profile, model.protocol
    finest, coarsest = (" x ".join(f"{mm:.2g}" for mm in spacing) for spacing in profile.spacing_mm)
    lines = [
        f"# {protocol.name}",
        "",
        protocol.description,
        "",
        "Research software, not a medical device. A clinician must review every contour. Commission this model on",
        "your own patients with `nnunet-pelvic evaluate` before any use.",
        "",
        f"- Written by {manifest.written_by}.",
        f"- Training data: {profile.cases} CT scans with voxels from {finest} to {coarsest} mm; patient positions: "
        f"{', '.join(profile.positions) or 'not recorded'}.",
        *(
            f"- The {name} stage: {info.trainer}, folds {', '.join(info.folds)}, tiles of "
            f"{info.configuration.patch_size} voxels at {[round(mm, 2) for mm in info.configuration.spacing]} mm."
            for name, info in manifest.stages.items()
        ),
        *(f"- {line}" for line in describe_compilation(manifest)),
        "",
        "| Structure | Volumes in training (cc) | Open ends |",
        "|---|---|---|",
        *(
            f"| `{name}` | {seen.volume_cc[0]:.1f} to {seen.volume_cc[1]:.1f} | {', '.join(protocol[name].open_ends)} |"
            for name, seen in profile.structures.items()
        ),
    ]
    return "\n".join(lines) + "\n"
