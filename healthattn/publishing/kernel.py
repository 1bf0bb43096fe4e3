"""The kernel that chapters run in."""

import subprocess
from typing import Any

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager

from healthattn.publishing import RAISE_GC_THRESHOLD


class OwnKernelManager(AsyncKernelManager):
    """Starts `sys.executable`, whichever other environment has registered itself with Jupyter as `python3`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), **options)

    async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
        """Start it without its own log, which would break up the progress bars. Cells' output is not affected."""
        options["extra_arguments"] = [*options["extra_arguments"], f"--IPKernelApp.code_to_run={RAISE_GC_THRESHOLD}"]
        await super().start_kernel(stderr=subprocess.DEVNULL, **options)
