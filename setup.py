"""Adds the start-up file that installs the nnU-Net hook. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithHook(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel takes nothing from the build folder.
        root = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        Path(root, "nnunet_pelvic.pth").write_text("import nnunet_pelvic.plugin.hook as h; h.install()\n")


setup(cmdclass={"build_py": BuildWithHook})
