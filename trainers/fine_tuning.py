"""Starts a clinic's own model from a general one."""

from pathlib import Path

from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.preprocessing import REFINE_CONFIGURATION
from nnunet_pelvic.structures.matching import match_name
from nnunet_pelvic.trainers.base import MaskedTrainer

LEARNING_RATE_SHARE = 0.3


def start_from(base: Path, trainer: MaskedTrainer) -> None:
    """Copy the weights of the same fold, or of the first. Outputs that `base` lacks keep their fresh ones."""
    model = load_model(base)
    stage = model.fine if trainer.configuration_name == REFINE_CONFIGURATION else model.coarse
    if stage is None:
        return
    folds = stage.info.folds
    theirs = stage.networks()[folds.index(str(trainer.fold)) if str(trainer.fold) in folds else 0].state_dict()
    protocol = trainer.info.protocol
    matches = ((match_name(name, protocol), old) for old, name in enumerate(model.protocol.names))
    shared = {protocol.names.index(name): old for name, old in matches if name in protocol.names}
    for key, weights in trainer.module.state_dict().items():
        if "seg_layers" in key:
            weights[list(shared)] = theirs[key][list(shared.values())].to(weights.device)
        else:
            weights.copy_(theirs[key])
    trainer.initial_lr *= LEARNING_RATE_SHARE
    kept = ", ".join(protocol.names[new] for new in shared) or "none"
    trainer.print_to_log_file(f"Fine-tuning; outputs kept from the general model: {kept}")
