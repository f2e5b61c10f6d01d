from nnunet_pelvic.errors import InputError


def command() -> None:
    """Check the installation."""
    from nnunet_pelvic.trainers.doctor import check_installation

    failed = []
    for check in check_installation():
        print(f"{'ok' if check.passed else 'FAILED' if check.needed else 'missing':8}{check.name}: {check.detail}")
        failed += [check.name] if check.needed and not check.passed else []
    if failed:
        raise InputError(f"The installation does not work: see {', '.join(failed)} above.")
